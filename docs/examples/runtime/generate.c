/* Streams token ids from a bundle: [mpirun -n RANKS] generate BUNDLE */
#include <kerf/runtime.h>

#include <stdio.h>
#include <stdlib.h>

static void check(kerf_status *status) {
  if (!status)
    return;
  fprintf(stderr, "%s\n", kerf_status_get_message(status));
  kerf_status_free(status);
  exit(1);
}

static void generate(kerf_engine *engine) {
  const int32_t prompt[] = {1, 2, 3};
  kerf_request_options options = {
      .struct_size = sizeof options, .prompt = prompt, .prompt_length = 3, .max_new_tokens = 16};
  kerf_request *request = NULL;
  check(kerf_engine_submit(engine, &options, 1, &request));

  kerf_request_state state = {.struct_size = sizeof state};
  for (size_t shown = 0; state.finish == KERF_RUNNING;) {
    check(kerf_request_wait(request, shown + 1, -1, &state));
    while (shown < state.token_count)
      printf("%d\n", state.tokens[shown++]);
  }
  kerf_request_release(request);
}

int main(int argc, char **argv) {
  kerf_engine *engine = NULL;
  check(kerf_engine_create(argc > 1 ? argv[1] : "model.bundle", NULL, &engine));
  kerf_engine_info info = {.struct_size = sizeof info};
  check(kerf_engine_get_info(engine, &info));
  if (info.rank == 0)
    generate(engine);
  else
    check(kerf_engine_serve(engine));
  kerf_engine_destroy(engine);
  return 0;
}
