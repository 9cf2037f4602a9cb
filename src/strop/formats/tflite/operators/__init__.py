"""The meaning of each TFLite and Circle operator, a module for each family. Importing one registers its operators."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
