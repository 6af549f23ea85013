"""Python runs this at its start. It completes the simulated device as soon as Paddle has been imported."""

import ctypes
import os
import sys
from importlib.machinery import PathFinder


class AfterPaddle:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "paddle":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_complete(module):
            ctypes.CDLL(os.environ["SIMULATOR_LOADS_FIRST"], ctypes.RTLD_GLOBAL)
            execute(module)
            if "sim" in (module.device.get_all_custom_device_type() or []):
                from tests.accelerator.simulator import paddle_gaps

                paddle_gaps.install()

        spec.loader.exec_module = execute_and_complete
        return spec


sys.meta_path.insert(0, AfterPaddle)
