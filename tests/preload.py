"""What the ranks of `tests.ranks` would each take seconds to import."""

import importlib
import importlib.util

for name in ("pytest", "torch._dynamo", "fusedops.engine.loading.opened", "tests.engine.tiny"):
    importlib.import_module(name)
if importlib.util.find_spec("triton"):
    importlib.import_module("fusedops.runtime.interpreter")
