"""The parts that netcarve's scripts are made of. docs/architecture.md is the map."""

import os

__version__ = "0.4.0"

# Both runtimes report their use to their makers, unless these are set when they are first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
