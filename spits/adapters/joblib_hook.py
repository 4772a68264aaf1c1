"""Registers the joblib backend when joblib is imported, so `import spits` need not import it."""

import sys
from importlib import import_module
from typing import Any


def install_backend_hook() -> None:
    if "joblib" in sys.modules:
        _register_backend()
    else:
        sys.meta_path.insert(0, _JoblibImportHook())


def _register_backend() -> None:
    sys.modules["joblib"].register_parallel_backend("spits", _create_backend)


def _create_backend(*args: Any, **kwargs: Any) -> Any:
    return import_module("spits.adapters.joblib_backend").SpitsBackend(*args, **kwargs)


class _JoblibImportHook:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "joblib":
            return None
        other_finders = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(
            filter(None, (finder.find_spec(name, path) for finder in other_finders)), None
        )
        if spec:
            execute = spec.loader.exec_module

            def execute_and_register(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may be shared
                    _register_backend()

            spec.loader.exec_module = execute_and_register
        return spec
