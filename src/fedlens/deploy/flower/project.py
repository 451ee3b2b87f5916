"""The Flower app's project file. It holds no code, and names the installed package's apps."""

import json
from collections.abc import Mapping

from fedlens import __version__

_PROJECT = f"""\
[project]
name = "fedlens"
version = "{__version__}"
description = "The ServerApp and ClientApp of the installed fedlens"
license = "Apache-2.0"

[tool.flwr.app]
publisher = "fedlens"

[tool.flwr.app.components]
serverapp = "fedlens.deploy.flower_app:server"
clientapp = "fedlens.deploy.flower_app:client"

[tool.flwr.app.config]
"""


def app_project(config: Mapping[str, str]) -> str:
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in config.items())
    return _PROJECT + "".join(lines)
