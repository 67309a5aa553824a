// The planning options. The passes take them from here, and `make generate` derives the rest: the
// C++ structs, the flags of --kerf-auto-shard and of the commands, and Python's keywords.
#ifndef KERF_TRANSFORMS_OPTIONS_TD
#define KERF_TRANSFORMS_OPTIONS_TD

include "mlir/Pass/PassBase.td"

class Planning<string placeholder, string python> {
  // What stands for the value in --help.
  string metavar = placeholder;
  string pythonType = python;
  // `kerf generate` has its own prompt and length, and so lacks these flags.
  bit isWorkload = false;
}

class Count<string member, string flag, string initial, string help>
    : Option<member, flag, "int64_t", initial, help>, Planning<"N", "int | None">;
class Switch<string member, string flag, string help>
    : Option<member, flag, "bool", "false", help>, Planning<"", "bool">;
class Counts<string member, string flag, string help>
    : ListOption<member, flag, "int64_t", help>, Planning<"N,N,...", "Sequence[int] | None">;
class Text<string member, string flag, string placeholder, string help,
           string python = "str | os.PathLike[str] | None">
    : Option<member, flag, "std::string", "", help>, Planning<placeholder, python>;
// The commands and Python take all of these in one option, the mesh.
class Axis<string name, string help> : Count<name, name, "1", help>;

def Tp : Axis<"tp", "The number of tensor-parallel ranks">;
def Cp : Axis<"cp", "The number of context-parallel ranks">;
def Pp : Axis<"pp", "The number of pipeline-parallel stages">;
def Dp : Axis<"dp", "The number of data-parallel replicas">;
def MinLocalSize : Count<"minLocalSize", "min-local-size", "1",
  "The least that a busy rank holds of a split feature dimension">;
def SimpleShard : Switch<"simpleShard", "simple-shard",
  "Split every linear by columns and all-gather">;
def ExpertParallel : Switch<"expertParallel", "expert-parallel",
  "Give each rank whole experts, instead of a part of each one's width">;
def Stages : Counts<"stages", "stages", "The layers of each pipeline stage (default: balanced)">;
def SequenceParallel : Switch<"sequenceParallel", "sequence-parallel",
  "Split the tokens of norms and residuals over the tensor-parallel ranks">;
def ShardWeights : Switch<"shardWeights", "shard-weights",
  "Store each matrix once over the data-parallel replicas, as FSDP does">;
def ShardExperts : Switch<"shardExperts", "shard-experts",
  "Split the experts over the data-parallel replicas, which each keep their own attention">;
def Overlap : Switch<"overlap", "overlap", "Overlap collectives with computation">;
def Split : Counts<"split", "split", "The share of each tensor-parallel rank (default: equal)">;
def WholeGroups : Switch<"wholeGroups", "whole-groups",
  "Let no rank read part of two key/value heads' groups">;
def Reproducible : Switch<"reproducible", "reproducible",
  "Give the same bits on every mesh and in every batch">;
def TpPlan : Text<"tpPlan", "tp-plan", "FILE", "Pin weights as a transformers tp_plan does">;

def Devices : Count<"devices", "devices", "0", "Search the mesh's open axes, for so many devices">;
def Nodes : Count<"nodes", "nodes", "0", "The hosts that the devices are in">;
def Hardware : Text<"hardware", "hardware", "NAME|FILE",
  "A preset such as h100, a list such as 2xrtx4090,rtx3060, or a profile (default: this machine)">;
def Memory : Text<"memory", "memory", "SIZES", "Each device's, such as 24G,8G or 7x24G,12G",
  "str | Sequence[str] | None">;
let isWorkload = true in {
def Prompt : Count<"prompt", "prompt", "0", "Tokens in each prompt (default: 512)">;
def Generate : Count<"generate", "generate", "0", "New tokens for each request (default: 128)">;
def Batch : Count<"batch", "batch", "0",
  "Requests at once (default: 1; for throughput, 32 a device)">;
def Objective : Text<"objective", "objective", "GOAL", "What to choose for (default: latency)",
  "str | None">;
}

// In the order of the members of the C++ structs, so a new one goes last.
def ShardingOptions {
  list<Option> members = [Tp, MinLocalSize, SimpleShard, ExpertParallel, Cp, Pp, Dp, Stages,
                          SequenceParallel, ShardWeights, Overlap, Split, WholeGroups, TpPlan,
                          ShardExperts, Reproducible];
}
def SearchOptions {
  list<Option> members = [Devices, Nodes, Hardware, Memory, Prompt, Generate, Batch, Objective];
}

#endif // KERF_TRANSFORMS_OPTIONS_TD
