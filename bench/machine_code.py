"""What a kernel's SASS says of its speed."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpuconv.toolchain.sass import Instruction, MachineCode

_TENSOR_CORE = ("HMMA", "HGMMA")
_LOADS, _STORES = ("LDG.", "LDGSTS", "LD.", "UTMALDG", "UBLKCP"), ("STG", "ST.", "UTMASTG", "UBLKCP")
_WIDTHS = {"128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


class Code(NamedTuple):
    registers: int
    widest_load: int  # bytes per lane, from global memory
    widest_store: int
    per_mma: float | None  # instructions in the main loop for each tensor-core one


def _width(opcode: str) -> int:
    name, *modifiers = opcode.split(".")
    return 16 if name.startswith("U") else next((_WIDTHS[part] for part in modifiers if part in _WIDTHS), 4)


def _widest(instructions: Sequence[Instruction], prefixes: tuple[str, ...]) -> int:
    return max((_width(opcode) for _, opcode, _ in instructions if opcode.startswith(prefixes)), default=0)


def _products(instructions: Sequence[Instruction]) -> int:
    return sum(instruction.opcode.startswith(_TENSOR_CORE) for instruction in instructions)


def main_loop(instructions: Sequence[Instruction]) -> Sequence[Instruction]:
    """Of the innermost loops that multiply on tensor cores, the one that does so most. Empty if there is none."""
    position = {instruction.address: index for index, instruction in enumerate(instructions)}
    loops = []
    for end, (address, opcode, operands) in enumerate(instructions):
        target = re.search(r"0x([0-9a-f]+)$", operands) if opcode.startswith("BRA") else None
        if target and int(target[1], 16) < address:
            body = instructions[position[int(target[1], 16)] : end + 1]
            # Rare paths lie after the exit, and branch back without being loops.
            if _products(body) and all(instruction.opcode != "EXIT" for instruction in body):
                loops.append(body)

    def holds(outer: Sequence[Instruction], inner: Sequence[Instruction]) -> bool:
        return outer is not inner and outer[0].address <= inner[0].address and inner[-1].address <= outer[-1].address

    return max((loop for loop in loops if not any(holds(loop, other) for other in loops)), key=_products, default=[])


def inspect(code: MachineCode) -> Code:
    loop = main_loop(code.instructions)
    per_mma = round(len(loop) / _products(loop), 1) if loop else None
    return Code(code.registers, _widest(code.instructions, _LOADS), _widest(code.instructions, _STORES), per_mma)
