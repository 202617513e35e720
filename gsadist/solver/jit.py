"""Turns IR into machine code for the CPU that this process runs on."""

import ctypes
import sys
from contextlib import suppress

import llvmlite.binding as llvm
import numpy as np

from gsadist.solver.emit import Module

#: Lines of IR. LLVM's passes speed up small models by up to a third, and large ones hardly at all.
_MOST_OPTIMISED = 10_000


def _address(name: str) -> int:
    """Of a function in C's maths library."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


class MachineCode:
    """llvmlite admits one thread at a time to LLVM, so this needs no lock of its own."""

    def __init__(self, module: Module):
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        for name in module.library_functions:
            llvm.add_symbol(f"gsadist_{name}", _address(name))
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=llvm.get_host_cpu_name(),
            features=llvm.get_host_cpu_features().flatten(),
            opt=1,
            jit=True,
            reloc="pic",
            codemodel="small",
        )
        parsed = llvm.parse_assembly(str(module))
        if sum(len(function.lines) for function in module.functions.values()) <= _MOST_OPTIMISED:
            _optimise(parsed, machine)
        self._engine = llvm.create_mcjit_compiler(parsed, machine)
        self._engine.finalize_object()
        self._functions = {}
        for name, function in module.functions.items():
            kind = ctypes.CFUNCTYPE(
                ctypes.c_int64, *[ctypes.c_void_p] * (1 + len(function.arguments))
            )
            self._functions[name] = kind(self._engine.get_function_address(name))

    def call(self, name: str, *arguments: np.ndarray | int) -> int:
        """Releases the GIL. An array is passed as the address of its first element."""
        return self._functions[name](
            *(x if isinstance(x, int) else x.ctypes.data for x in arguments)
        )


def _optimise(parsed: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    manager = passes.getModulePassManager()
    manager.run(parsed, passes)
    # llvmlite 0.50 never frees it, which would cost 0.2 MB a model.
    with suppress(AttributeError):
        llvm.newpassmanagers.NewPassManager._dispose(manager)
        manager.detach()
