"""Turns IR into machine code for the CPU that this process runs on."""

import ctypes
import sys

import llvmlite.binding as llvm
from numba.core.compiler_lock import global_compiler_lock

from gsadist.solver.emit import Module


def _address(name: str) -> int:
    """Of a function in C's maths library."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


class MachineCode:
    """The addresses are valid for as long as this object lives."""

    def __init__(self, module: Module):
        # Numba drives the same LLVM, which is not thread-safe.
        with global_compiler_lock:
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
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
            self._engine.finalize_object()
            self.addresses: dict[str, int] = {
                function.name: self._engine.get_function_address(function.name)
                for function in module.functions
            }
