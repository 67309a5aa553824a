# ruff: noqa: F821 (lit provides `config` and `lit_config`)
import os

import lit.formats

config.name = "Kerf"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = os.path.join(lit_config.params["build"], "test", "lit")
config.environment["PATH"] = os.pathsep.join(
    [os.path.join(lit_config.params["build"], "bin"), lit_config.params["llvm"], os.environ["PATH"]]
)
config.substitutions.append(
    ("%plugin", os.path.join(lit_config.params["build"], "lib", "libkerf_mlir_plugin.so"))
)
