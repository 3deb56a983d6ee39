"""Makes the modules that a command's flags or config file name importable, where that is safe."""

from fastrl._cli.env_modules import (
    allow_local_modules,
    allow_stored_module,
    import_given_wrappers,
    import_stored_wrappers,
)
from fastrl._cli.train_flags import GivenSettings


def allow_given_modules(given: GivenSettings) -> None:
    if given.file_naming_env is not None:
        allow_stored_module(given.task["env"], given.file_naming_env)
    elif "env" in given.task:
        allow_local_modules(given.task["env"])
    if given.file_naming_wrappers is not None:
        import_stored_wrappers(given.agent["env_wrapper"], given.file_naming_wrappers)
    elif "env_wrapper" in given.agent:
        import_given_wrappers(given.agent["env_wrapper"])
