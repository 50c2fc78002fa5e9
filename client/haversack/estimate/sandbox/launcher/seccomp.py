"""Filters of system calls, and the requests that they pass to a supervising process."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import struct
from typing import NamedTuple

from . import linux

ALLOW = 0x7FFF0000
ASK = 0x7FC00000
"""The call waits for the supervisor's `answer`."""
PRETEND = 0x50000
"""The call returns 0, and does nothing."""

# The filter's instructions, and the offsets of what they can load.
_LOAD = 0x20
_AND = 0x54
_JUMP_IF_EQUAL = 0x15
_JUMP_IF_AT_LEAST = 0x35
_RETURN = 0x06
_NUMBER_OFFSET = 0
_ARCHITECTURE_OFFSET = 4
_ARGUMENTS_OFFSET = 16

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_FIRST_X32_NUMBER = 0x40000000
_SET_MODE_FILTER = 1
_NEW_LISTENER = 8
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_CONTINUE = 1
_REQUEST = struct.Struct("QIIiIQ6Q")

_Instruction = tuple[int, int, int, int]
"""An operation, how many instructions to skip if it is true and if it is false, and an operand."""


class Test(NamedTuple):
    """Holds if the low 32 bits of an argument, under a mask, equal a value."""

    argument: int
    value: int
    mask: int = 0xFFFFFFFF


class Rule(NamedTuple):
    call: str
    action: int
    tests: tuple[Test, ...] = ()


class Request(NamedTuple):
    key: int
    thread: int
    call: str
    arguments: list[int]

    def read(self, address: int, size: int) -> bytes:
        """The caller's memory, as far as it is mapped."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)


def fail_with(error: int) -> int:
    return PRETEND | error


def install(rules: list[Rule]) -> int:
    """The first rule that matches a call decides it, and a call that none matches is allowed.

    Returns the descriptor on which requests arrive.
    """
    program = [
        # Other calling conventions number the calls differently.
        (_LOAD, 0, 0, _ARCHITECTURE_OFFSET),
        (_JUMP_IF_EQUAL, 0, 2, _ARCHITECTURES[os.uname().machine]),
        (_LOAD, 0, 0, _NUMBER_OFFSET),
        (_JUMP_IF_AT_LEAST, 0, 1, _FIRST_X32_NUMBER),
        (_RETURN, 0, 0, fail_with(errno.ENOSYS)),
    ]
    for rule in rules:
        program += _compile(rule)
    program.append((_RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    return linux.call("seccomp", _SET_MODE_FILTER, _NEW_LISTENER, header)


def _compile(rule: Rule) -> list[_Instruction]:
    """It is written from its end, so that each mismatch can skip what follows."""
    number = linux.number(rule.call)
    if number is None:
        return []
    code = [(_RETURN, 0, 0, rule.action)]
    for test in rule.tests:
        code = [
            (_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * test.argument),
            (_AND, 0, 0, test.mask),
            (_JUMP_IF_EQUAL, 0, len(code), test.value & test.mask),
            *code,
        ]
    return [(_LOAD, 0, 0, _NUMBER_OFFSET), (_JUMP_IF_EQUAL, 0, len(code), number), *code]


def receive(listener: int) -> Request:
    buffer = bytearray(_REQUEST.size)
    fcntl.ioctl(listener, _RECEIVE, buffer)
    key, thread, _flags, number, _architecture, _address, *arguments = _REQUEST.unpack(buffer)
    return Request(key, thread, linux.name_of(number), arguments)


def answer(listener: int, request: Request, error: int) -> None:
    """Fail the call with this error, or let it go on if that is 0."""
    response = struct.pack("QqiI", request.key, 0, -error, 0 if error else _CONTINUE)
    fcntl.ioctl(listener, _SEND, response)
