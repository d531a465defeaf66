"""Puts the stand-in kernels in place when vLLM or SGLang is first imported, in any process that has this folder on
its PYTHONPATH. SGLang's schedulers are processes of their own, so an import in the test would not reach them."""

import importlib.machinery
import sys


class _Trigger:
    waiting = {"vllm": "vllm_kernels", "sglang": "sglang_kernels"}

    def find_spec(self, name, path=None, target=None):
        if name not in self.waiting or not (spec := importlib.machinery.PathFinder.find_spec(name)):
            return None
        execute = spec.loader.exec_module

        def with_stand_ins(module):
            stand_ins = importlib.import_module(self.waiting.pop(name))
            stand_ins.before_import()
            execute(module)
            stand_ins.after_import()

        spec.loader.exec_module = with_stand_ins
        return spec


sys.meta_path.insert(0, _Trigger())
