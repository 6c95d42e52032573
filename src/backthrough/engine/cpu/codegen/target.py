"""A target describes the processor that code is generated for."""

from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    lanes: int  # floats in a vector
    registers: int
    doubles: bool = False  # A float then has 64 bits.

    def for_doubles(self) -> "Target":
        return replace(self, lanes=self.lanes // 2, doubles=True)

    @property
    def float_bytes(self) -> int:
        return 8 if self.doubles else 4

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def panel(self) -> int:
        """This many columns of a product are accumulated together."""
        return self.lanes * (4 if self.registers == 32 else 2)

    def rows_in_registers(self, vectors: int) -> int:
        """Count the rows whose accumulators fit beside one row of weights and a broadcast operand."""
        return min(12, (self.registers - vectors - 2) // vectors) // 2 * 2


@cache
def host() -> Target:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if features.get("avx512f"):
        lanes, registers = 16, 32
    elif features.get("avx"):
        lanes, registers = 8, 16
    else:
        lanes, registers = 4, 16 if triple.startswith("x86_64") else 32
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), lanes, registers)
