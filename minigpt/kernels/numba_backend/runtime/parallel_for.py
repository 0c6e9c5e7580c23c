"""`for task in parallel_for(thread_id, task_count)`: a work-stealing loop.

The caller is thread 0. It publishes its kernel and arguments, and each worker calls the same kernel
with its own `thread_id`. So every thread runs the code before the loop, no code may follow the
loop, and no thread may leave it early.

Each thread starts on its own range of tasks, which keeps its rows in its cache from one kernel to
the next. It then steals from the other ranges, so a delayed thread does not stall the job.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from minigpt.kernels.numba_backend.runtime.atomics import (
    ACTIVE_WORKERS,
    JOB_ARGUMENTS,
    JOB_FUNCTION,
    JOB_SEQUENCE,
    JOB_THREAD_COUNT,
    NEXT_TASK,
    POOL_IN_USE,
    SLOT_STRIDE,
    THREAD_COUNT,
    atomic_exchange,
    atomic_fetch_add,
    atomic_load,
    atomic_store,
    wait_for_change,
    wake_thread,
)
from minigpt.kernels.numba_backend.runtime.ir_builder import (
    INT64,
    IRBuilder,
    IRInt,
    Value,
    intrinsic,
)
from minigpt.kernels.numba_backend.runtime.jit import Int64Ptr, jitable
from minigpt.kernels.numba_backend.runtime.numba_internals import (
    cgutils,
    emit_jitable_call,
    register_iterator,
)
from minigpt.kernels.numba_backend.runtime.pointer import INT64_PTR, IRPointer

TRAMPOLINE_TYPE = ir.FunctionType(ir.VoidType(), [INT64, INT64])  # (thread_id, arguments address)


@jitable
def _publish_job(thread_id: int, task_count: int, function: int, arguments: int) -> int:
    """On thread 0, start the workers on this job. Return the number of threads that run it."""
    if thread_id:
        return int(atomic_load(JOB_THREAD_COUNT))
    if task_count < 2 or atomic_load(THREAD_COUNT) < 2 or atomic_exchange(POOL_IN_USE, 1):
        return 1  # if another caller is using the pool, this one runs serially
    thread_count = min(task_count, int(atomic_load(THREAD_COUNT)))
    for owner in range(thread_count):
        atomic_store(NEXT_TASK + owner * SLOT_STRIDE, task_count * owner // thread_count)
    atomic_store(JOB_THREAD_COUNT, thread_count)
    atomic_store(JOB_FUNCTION, function)
    atomic_store(JOB_ARGUMENTS, arguments)
    atomic_fetch_add(JOB_SEQUENCE, 1)
    for worker_id in range(1, thread_count):
        wake_thread(worker_id)
    return thread_count


@jitable
def _claim_task(thread_id: int, task_count: int, thread_count: int, cursor: Int64Ptr) -> int:
    """Return an unclaimed task, or -1. Thread 0 gets -1 only after all tasks have finished."""
    if thread_count == 1:
        cursor[0] += 1
        return int(cursor[0] - 1) if cursor[0] <= task_count else -1
    while cursor[0] < thread_count:  # the cursor counts the ranges found empty
        owner = (thread_id + cursor[0]) % thread_count
        task = int(atomic_fetch_add(NEXT_TASK + owner * SLOT_STRIDE, 1))
        if task < task_count * (owner + 1) // thread_count:
            return task
        cursor[0] += 1
    if thread_id == 0:
        atomic_fetch_add(JOB_SEQUENCE, 1)
        active_count = atomic_load(ACTIVE_WORKERS)
        while active_count:
            active_count = wait_for_change(0, ACTIVE_WORKERS, active_count)
        atomic_store(POOL_IN_USE, 0)
    return -1


class _TaskIterator(types.SimpleIteratorType):  # type: ignore[misc]
    pass


_ITERATOR_FIELDS = frozendict(  # the arguments of `_claim_task`
    thread_id=types.int64, task_count=types.int64, thread_count=types.int64, cursor=INT64_PTR
)


@register_model(_TaskIterator)
class _TaskIteratorModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, iterator_type: _TaskIterator) -> None:
        super().__init__(manager, iterator_type, list(_ITERATOR_FIELDS.items()))


@intrinsic(_TaskIterator("tasks", types.int64)(types.int64, types.int64))
def parallel_for(builder: IRBuilder, thread_id: IRInt, task_count: IRInt) -> Value:
    llvm, kernel = builder.llvm, builder.llvm.function
    # Numba passes two pointers of its own, for the result and the exception, before `thread_id`.
    arguments = builder.alloca(cgutils.make_anonymous_struct(llvm, kernel.args[3:]))
    job = [
        llvm.ptrtoint(value, INT64) for value in (_emit_trampoline(kernel, arguments), arguments)
    ]
    typed_values = [(types.int64, value) for value in (thread_id.value, task_count.value, *job)]
    thread_count = emit_jitable_call(builder.context, llvm, _publish_job, *typed_values)
    cursor = IRPointer.from_address(builder, INT64_PTR, builder.alloca(INT64(0)))
    fields = [thread_id.value, task_count.value, thread_count, cursor.value]
    return cgutils.make_anonymous_struct(llvm, fields)


def _emit_next(context: Any, llvm: Any, signature: Any, values: list[Value], result: Any) -> None:
    fields = zip(_ITERATOR_FIELDS.values(), cgutils.unpack_tuple(llvm, values[0]), strict=True)
    task = emit_jitable_call(context, llvm, _claim_task, *fields)
    result.set_valid(IRInt(IRBuilder(context, llvm), task) > -1)
    result.yield_(task)


register_iterator(_TaskIterator, _emit_next)


@intrinsic(types.none(types.int64))
def run_job(builder: IRBuilder, thread_id: IRInt) -> None:
    """Run the published kernel as thread `thread_id`."""
    function = atomic_load(builder, builder.as_int(JOB_FUNCTION))
    arguments = atomic_load(builder, builder.as_int(JOB_ARGUMENTS))
    trampoline = builder.llvm.inttoptr(function, TRAMPOLINE_TYPE.as_pointer())
    builder.llvm.call(trampoline, [thread_id.value, arguments])


def _emit_trampoline(kernel: Any, arguments: Value) -> Value:
    """Emit a function of TRAMPOLINE_TYPE that unpacks the arguments and calls `kernel`."""
    function = ir.Function(kernel.module, TRAMPOLINE_TYPE, f"{kernel.name}.trampoline")
    function.linkage = "internal"
    llvm = ir.IRBuilder(function.append_basic_block())
    thread_id, address = function.args
    values = cgutils.unpack_tuple(llvm, llvm.load(llvm.inttoptr(address, arguments.type)))
    unused_outputs = [llvm.alloca(argument.type.pointee) for argument in kernel.args[:2]]
    llvm.call(kernel, [*unused_outputs, thread_id, *values], attrs=("noinline",))
    llvm.ret_void()
    return function
