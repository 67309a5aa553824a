/* Kerf's runtime: runs a bundle that kerf-compile wrote.
 *
 * Errors. A function that can fail returns a kerf_status*: NULL for success, else an error that
 * the caller frees. No function exits, aborts or throws.
 *
 * Structs. Zero a struct, set `struct_size` to its sizeof, then set the fields that you need: zero
 * always means the default. Later versions only add fields at the end.
 *
 * Threads. Any function may be called from any thread, except that nothing else may use a handle
 * while it is being destroyed or released.
 */
#ifndef KERF_RUNTIME_H
#define KERF_RUNTIME_H

/* NOLINTBEGIN(modernize-*, readability-identifier-naming, performance-enum-size): this is C. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KERF_API __attribute__((visibility("default")))

KERF_API const char *kerf_version(void);

/* ---- Status ---- */

typedef struct kerf_status kerf_status;

typedef enum kerf_status_code {
  KERF_OK = 0,
  KERF_INVALID_ARGUMENT = 1,
  KERF_NOT_FOUND = 2,      /* a file or a tensor */
  KERF_INVALID_FILE = 3,   /* damaged, or not what the model needs */
  KERF_OUT_OF_MEMORY = 4,  /* on the host or a GPU */
  KERF_UNAVAILABLE = 5,    /* a library, the driver, or enough GPUs */
  KERF_DEVICE_FAILURE = 6, /* the engine is of no further use */
  KERF_RANK_FAILURE = 7,   /* a rank failed or timed out; the engine is of no further use */
  KERF_NOT_FINITE = 8,     /* a request's logits held NaN or infinity; the others go on */
  KERF_INTERNAL = 9,
  KERF_QUEUE_FULL = 10 /* nothing was queued; submit again once a request has finished */
} kerf_status_code;

KERF_API kerf_status_code kerf_status_get_code(const kerf_status *status);
/* Valid until the status is freed. */
KERF_API const char *kerf_status_get_message(const kerf_status *status);
KERF_API void kerf_status_free(kerf_status *status);

/* ---- Tensors ---- */

typedef enum kerf_dtype {
  KERF_F32 = 0,
  KERF_BF16 = 1,
  KERF_F16 = 2,
  KERF_I64 = 3,
  KERF_I32 = 4,
  KERF_BOOL = 5 /* a byte each */
} kerf_dtype;

/* In host memory, dense and row-major. */
typedef struct kerf_tensor {
  size_t struct_size;
  kerf_dtype dtype;
  size_t dims;
  const int64_t *shape;
  const void *data;
} kerf_tensor;

/* ---- Engine ---- */

typedef struct kerf_engine kerf_engine;

typedef enum kerf_launch {
  KERF_LAUNCH_AUTO = 0, /* MPI if a launcher such as mpirun started several, else threads */
  KERF_LAUNCH_THREADS = 1,
  KERF_LAUNCH_MPI = 2
} kerf_launch;

typedef enum kerf_choice {
  KERF_DEFAULT = 0, /* as the field says */
  KERF_ON = 1,
  KERF_OFF = 2
} kerf_choice;

/* Records each op's tensors in a folder, for kerf-diff. An empty filter lets everything through. */
typedef struct kerf_trace_options {
  size_t struct_size;
  /* New, empty, or an earlier trace, which is replaced when the engine is destroyed, unless the
   * engine has failed. */
  const char *folder;
  const int32_t *ranks;
  size_t rank_count;
  /* The engine's steps count from 0. */
  const int32_t *steps;
  size_t step_count;
  /* Names of ops or of the modules above them, which may have the shell's wildcards. */
  const char *const *ops;
  size_t op_count;
  /* Also keep every element of the inputs and outputs. */
  bool values;
} kerf_trace_options;

typedef struct kerf_engine_options {
  size_t struct_size;
  /* A checkpoint's folder, in place of the one that the bundle refers to. */
  const char *weights;
  /* For benchmarks. The values are the same on every run and for every mesh. */
  bool random_weights;
  /* Whether requests may ask for logits. It takes memory for `step_tokens` rows of them. */
  bool keep_logits;
  kerf_launch launch;
  /* Compute threads in this process, at least one a rank. Default: its share of the cores. */
  int32_t threads;
  /* Tokens in one request, prompt included. Default: the model's limit, or what the cache holds. */
  int32_t max_context;
  /* Requests that a replica runs at once; more wait their turn. Default: 64. */
  int32_t max_batch;
  /* Tokens in one step; longer prompts go in chunks. Default: 512 on the CPU, 2048 on CUDA. */
  int32_t step_tokens;
  /* Bytes of KV cache on each rank. Default: enough for full batches, if that fits. */
  int64_t kv_memory;
  /* The GPU of each rank on this host; ranks may share one. Default: 0, 1, 2 and so on, or if
   * they differ in size, the larger ones for the ranks that hold more. */
  const int32_t *gpus;
  size_t gpu_count;
  /* How long a rank waits for another in a step. Default: 1200 on the CPU, 120 on CUDA. */
  double timeout_seconds;
  const kerf_trace_options *trace;
  /* Requests that have been submitted and have not finished. Default: 65536. */
  int32_t max_requests;
  /* Points to the MPI_Comm whose processes are the ranks; Kerf works on a duplicate of it. MPI must
   * have MPI_THREAD_MULTIPLE if the host calls it too while the engine lives. Default: all. */
  const void *mpi_communicator;
  /* Weights in memory, each with its name in `tensor_names`. They go before those of `weights`, and
   * are read only while the engine is being created. */
  const kerf_tensor *tensors;
  const char *const *tensor_names;
  size_t tensor_count;
  /* The next three change results by rounding alone. With `keep_logits` or `trace` their default is
   * off. Requests that begin alike share the pages of that prefix. Default: on. */
  kerf_choice prefix_cache;
  /* Beside requests that decode, prompts go in chunks that make a step about five times as long.
   * Default: on, unless `step_tokens` is given. */
  kerf_choice timed_chunks;
  /* A step also checks drafts of the next tokens, taken from the request's own text. Default: on
   * for the CPU, off for CUDA. */
  kerf_choice speculation;
  /* The bundle of a small model with the same tokenizer, which then gives the drafts. */
  const char *draft_bundle;
} kerf_engine_options;

typedef struct kerf_engine_info {
  size_t struct_size;
  /* This process's first rank. Only rank 0 takes requests. */
  int32_t rank;
  int32_t ranks;
  int32_t threads;
  int32_t vocab_size;
  int32_t max_context;
  int32_t max_batch;
  int32_t step_tokens;
  /* Tokens that the KV cache holds, over all requests. */
  int64_t kv_tokens;
  /* Rank 0's device, in words. Valid as long as the engine. */
  const char *device;
  /* The mesh's dp. `max_batch` and `step_tokens` are those of each. */
  int32_t replicas;
  int32_t max_requests;
} kerf_engine_info;

typedef struct kerf_engine_stats {
  size_t struct_size;
  int64_t waiting_requests;
  int64_t running_requests;
  /* The tokens of the KV cache's pages that requests hold, and that only the prefix cache keeps. */
  int64_t held_tokens;
  int64_t kept_tokens;
  /* The rest count from the engine's start. */
  int64_t steps;
  int64_t prompt_tokens;
  /* Those of them that the prefix cache had. */
  int64_t cached_prompt_tokens;
  int64_t generated_tokens;
  int64_t preemptions;
  int64_t draft_tokens;
  int64_t accepted_draft_tokens;
} kerf_engine_stats;

/* Loads the weights and starts the ranks. Under MPI, all processes call it. `options` may be NULL.
 */
KERF_API kerf_status *kerf_engine_create(const char *bundle, const kerf_engine_options *options,
                                         kerf_engine **engine);
/* Cancels what is unfinished. On rank 0 it also ends the other processes' kerf_engine_serve. */
KERF_API void kerf_engine_destroy(kerf_engine *engine);
KERF_API kerf_status *kerf_engine_get_info(const kerf_engine *engine, kerf_engine_info *info);
/* As of the last step. If a rank has failed, it returns that error instead. */
KERF_API kerf_status *kerf_engine_get_stats(kerf_engine *engine, kerf_engine_stats *stats);
/* For MPI processes other than rank 0: waits until rank 0 destroys its engine. */
KERF_API kerf_status *kerf_engine_serve(kerf_engine *engine);

/* The GPUs that the CUDA back end can use. If it can use none, the status says what is missing. */
KERF_API kerf_status *kerf_count_gpus(int32_t *count);

/* Measures this host's cores, or its GPUs, for some seconds. `profile` gets the JSON that
 * kerf-compile --hardware reads, which the caller passes to free(). Under a launcher all processes
 * call it, each for one core or GPU, and all but the first get an empty string. */
KERF_API kerf_status *kerf_calibrate(bool gpus, char **profile);

/* ---- Requests ---- */

typedef struct kerf_request kerf_request;

typedef struct kerf_logit_bias {
  int32_t token;
  /* Added to the token's logit. Minus infinity bans the token. */
  float bias;
} kerf_logit_bias;

/* A bias that holds only at some places of the output. */
typedef struct kerf_logit_rule {
  int32_t token;
  /* As in kerf_logit_bias. Infinity forces the token, whatever else would ban it. */
  float bias;
  /* It holds for the new tokens from number `first` to number `last`, which count from 0. */
  int32_t first;
  int32_t last;
  /* It holds only right after these tokens. */
  const int32_t *after;
  size_t after_length;
} kerf_logit_rule;

/* A token is picked from the logits after the biases, then the repetition penalty, then the other
 * penalties and the mask. Kept logits and log-probabilities are those before all that. Nothing is
 * read from generation_config.json. */
typedef struct kerf_request_options {
  size_t struct_size;
  const int32_t *prompt;
  size_t prompt_length;
  /* Default: as many as the context holds. */
  int32_t max_new_tokens;
  /* 0 is greedy. Else the logits are divided by it, cut to `top_k`, then to `top_p`, then by
   * `min_p`, and sampled. */
  float temperature;
  int32_t top_k;
  float top_p;
  uint64_t seed;
  /* Go on past the model's end tokens. All of `max_new_tokens` must then fit the context. */
  bool ignore_eos;
  /* Keep a row of logits for each token fed. The engine needs `keep_logits`. */
  bool keep_logits;
  /* It ends with the first of these that it generates, even with `ignore_eos`. */
  const int32_t *stop_tokens;
  size_t stop_token_count;
  /* Drops the tokens that are less likely than this times the likeliest. */
  float min_p;
  /* Divides the positive logits, and multiplies the negative ones, of the tokens that are in the
   * prompt or have been generated. Default: 1. */
  float repetition_penalty;
  /* Taken off the logit of a token that has been generated: once, and once for each time. */
  float presence_penalty;
  float frequency_penalty;
  const kerf_logit_bias *logit_bias;
  size_t logit_bias_count;
  /* Bans a token that would repeat a run of this many tokens, those of the prompt included. */
  int32_t no_repeat_ngram_size;
  const kerf_logit_rule *logit_rules;
  size_t logit_rule_count;
  /* Give the log-probability of each generated token. The next two imply it. */
  bool logprobs;
  /* With each, give so many of the likeliest tokens at that place; at most 20. */
  int32_t top_logprobs;
  /* Also give those of the prompt's tokens from this one on. Token 0 has none. */
  int32_t score_from;
  /* Each token waits for its kerf_request_allow. */
  bool constrained;
  /* It shares cached pages only with requests that have the same text here. */
  const char *cache_salt;
} kerf_request_options;

typedef struct kerf_logprob {
  int32_t token;
  /* The natural logarithm. */
  float logprob;
} kerf_logprob;

typedef enum kerf_finish {
  KERF_RUNNING = 0,
  KERF_FINISH_EOS = 1,     /* the last token is an end token */
  KERF_FINISH_LENGTH = 2,  /* `max_new_tokens` */
  KERF_FINISH_CONTEXT = 3, /* `max_context` */
  KERF_FINISH_CANCELLED = 4,
  KERF_FINISH_FAILED = 5,
  KERF_FINISH_STOP = 6 /* the last token is one of `stop_tokens` */
} kerf_finish;

/* The pointers stay valid until the request is released. */
typedef struct kerf_request_state {
  size_t struct_size;
  kerf_finish finish;
  /* The tokens generated so far. */
  const int32_t *tokens;
  size_t token_count;
  /* Once finished, with `keep_logits`: `logit_rows` rows of `vocab_size`. */
  const float *logits;
  size_t logit_rows;
  /* From submission to the first generated token, and to the latest. */
  double first_token_seconds;
  double last_token_seconds;
  /* From the first generated token on: a row of 1 + `top_logprobs` for each scored token of the
   * prompt, and then for each generated one. It has that token, and then the likeliest. */
  const kerf_logprob *logprobs;
  size_t logprob_rows;
  /* The prompt's tokens that the prefix cache had. */
  int32_t cached_tokens;
} kerf_request_state;

/* Queues `count` requests at once, so that they can share steps. If one is refused, none runs. */
KERF_API kerf_status *kerf_engine_submit(kerf_engine *engine, const kerf_request_options *options,
                                         size_t count, kerf_request **requests);
/* Waits until the request has `token_count` tokens or has finished, or for `timeout_seconds` if
 * that is not negative. Then it fills `state`, and returns the request's error if it failed. */
KERF_API kerf_status *kerf_request_wait(kerf_request *request, size_t token_count,
                                        double timeout_seconds, kerf_request_state *state);
/* For a constrained request, once before each token: bit t % 32 of word t / 32 says whether token t
 * may be picked. */
KERF_API kerf_status *kerf_request_allow(kerf_request *request, const uint32_t *mask,
                                         size_t word_count);
KERF_API void kerf_request_cancel(kerf_request *request);
/* Cancels and frees a request. It may outlive its engine. */
KERF_API void kerf_request_release(kerf_request *request);

/* ---- Watchers: waiting for many requests in an event loop ---- */

typedef struct kerf_watcher kerf_watcher;

/* `descriptor` is readable while the watcher has tags. Only poll it, and only until the watcher is
 * destroyed, which may be before its requests end. */
KERF_API kerf_status *kerf_watcher_create(kerf_watcher **watcher, int32_t *descriptor);
KERF_API void kerf_watcher_destroy(kerf_watcher *watcher);
/* The watcher gets `tag`, once, when kerf_request_wait for `token_count` would not have to wait. */
KERF_API kerf_status *kerf_request_watch(kerf_request *request, size_t token_count,
                                         kerf_watcher *watcher, uint64_t tag);
/* Moves up to `capacity` tags to `tags`, and returns their number. */
KERF_API size_t kerf_watcher_take(kerf_watcher *watcher, uint64_t *tags, size_t capacity);

/* ---- Graphs: bundles of a function that is no language model ---- */

typedef struct kerf_graph kerf_graph;
typedef struct kerf_outputs kerf_outputs;

typedef struct kerf_graph_info {
  size_t struct_size;
  /* This process's first rank. Only rank 0 takes inputs. */
  int32_t rank;
  int32_t ranks;
  /* bundle.json has their names, types and shapes. */
  size_t input_count;
  size_t output_count;
  /* The first rank's device, in words. Valid as long as the graph. */
  const char *device;
} kerf_graph_info;

/* As for an engine. The options about tokens, requests and the cache are ignored. */
KERF_API kerf_status *kerf_graph_create(const char *bundle, const kerf_engine_options *options,
                                        kerf_graph **graph);
KERF_API void kerf_graph_destroy(kerf_graph *graph);
KERF_API kerf_status *kerf_graph_get_info(const kerf_graph *graph, kerf_graph_info *info);
KERF_API kerf_status *kerf_graph_serve(kerf_graph *graph);
/* Runs to the end; calls from several threads take turns. Replicas share out the batch. Floats of
 * any type serve for floats, and integers for integers. The graph stays usable if an input's type
 * or size is wrong, an id or index is out of range, or a kerf.require fails. After any other error
 * it returns that one. */
KERF_API kerf_status *kerf_graph_run(kerf_graph *graph, const kerf_tensor *inputs, size_t count,
                                     kerf_outputs **outputs);
/* The tensor's pointers stay valid until the outputs are released. */
KERF_API kerf_status *kerf_outputs_get(const kerf_outputs *outputs, size_t index,
                                       kerf_tensor *tensor);
KERF_API void kerf_outputs_release(kerf_outputs *outputs);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-*, readability-identifier-naming, performance-enum-size) */

#endif /* KERF_RUNTIME_H */
