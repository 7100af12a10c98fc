"""The flags that commands share."""

from .groups import json_option, option_group
from .models import (
    ModelChoice,
    loading,
    model_options,
    model_options_for,
    model_options_with,
    scoring_model_options,
)
from .options import run_options
from .programs import (
    ProgramSource,
    conversation_options,
    load_file,
    param_options,
    program_options,
    system_option,
    warn_without_running,
)

__all__ = [
    "ModelChoice",
    "ProgramSource",
    "conversation_options",
    "json_option",
    "load_file",
    "loading",
    "model_options",
    "model_options_for",
    "model_options_with",
    "option_group",
    "param_options",
    "program_options",
    "run_options",
    "scoring_model_options",
    "system_option",
    "warn_without_running",
]
