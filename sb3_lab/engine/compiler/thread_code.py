"""Emits the fork-join protocol that runs the parts of one kernel on several threads.

A pool is an array of slots, one for each thread. Slot 0 is the calling thread's, and starts with the thread count.
The caller offers part ``i`` in slot ``i`` and takes it back if no thread has begun it, so it never waits for a thread
that is asleep, or that a fork has left behind.
"""

import enum

from sb3_lab.engine.compiler.machine_code import has_cpu_feature

SLOT_WORDS = 16  # two cache lines, since CPUs fetch them in pairs
MAX_THREADS = 16
STATE, KERNEL, TABLE, PART_COUNT, PART_INDEX, LOCK, ACQUIRE_LOCK, RELEASE_LOCK = range(8)


class SlotState(enum.IntEnum):
    IDLE, OFFERED, RUNNING, ASLEEP = range(4)


def _format_fields() -> str:
    names = {"kernel": KERNEL, "table": TABLE, "count": PART_COUNT, "index": PART_INDEX, "lock": LOCK}
    names |= {"acquire": ACQUIRE_LOCK, "release": RELEASE_LOCK}
    return "\n".join(f"%{name}.field = getelementptr i64, ptr %slot, i64 {word}" for name, word in names.items())


def _get_spin_wait() -> tuple[str, str, int]:
    """The declaration and the call of the CPU's pause instruction, and the iterations in about 0.2 ms."""
    if has_cpu_feature("sse2"):
        return "declare void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse2.pause()", 8_000
    return "", "", 400_000


def emit_fork_join() -> str:
    """Define two functions, which use ``threads`` slots from ``pool`` on, and return when all the work is done.

    ``run_parts(pool, threads, kernel, table, max_parts)`` calls ``kernel(table, index, count)`` for each part.
    ``run_branches(pool, threads, first, second, table)`` calls each as ``branch(table, 0, threads, pool)``, with half
    of the slots.
    """
    declaration, pause, _ = _get_spin_wait()
    return f"""{declaration}
define void @offer_part(ptr %slot, ptr %kernel, ptr %table, i64 %index, i64 %count) {{
{_format_fields()}
store ptr %kernel, ptr %kernel.field
store ptr %table, ptr %table.field
store i64 %index, ptr %index.field
store i64 %count, ptr %count.field
%state = atomicrmw xchg ptr %slot, i64 {SlotState.OFFERED} seq_cst
%is_asleep = icmp eq i64 %state, {SlotState.ASLEEP}
br i1 %is_asleep, label %wake, label %end
wake:
%release = load ptr, ptr %release.field
%lock = load ptr, ptr %lock.field
call void %release(ptr %lock)
br label %end
end:
ret void
}}
define void @finish_part(ptr %slot, ptr %kernel, ptr %table, i64 %index, i64 %count) {{
%exchange = cmpxchg ptr %slot, i64 {SlotState.OFFERED}, i64 {SlotState.IDLE} seq_cst seq_cst
%is_unclaimed = extractvalue {{i64, i1}} %exchange, 1
br i1 %is_unclaimed, label %run, label %poll
run:
call void %kernel(ptr %table, i64 %index, i64 %count, ptr %slot)
ret void
poll:
%state = load atomic i64, ptr %slot acquire, align 8
%is_running = icmp eq i64 %state, {SlotState.RUNNING}
br i1 %is_running, label %spin, label %end
spin:
{pause}
br label %poll
end:
ret void
}}
define void @run_parts(ptr %pool, i64 %threads, ptr %kernel, ptr %table, i64 %max_parts) noinline {{
start:
%has_fewer = icmp ult i64 %threads, %max_parts
%count = select i1 %has_fewer, i64 %threads, i64 %max_parts
br label %fork
fork:
%i = phi i64 [1, %start], [%i.next, %offer]
%is_forking = icmp ult i64 %i, %count
br i1 %is_forking, label %offer, label %run
offer:
%offered = getelementptr [{SLOT_WORDS} x i64], ptr %pool, i64 %i
call void @offer_part(ptr %offered, ptr %kernel, ptr %table, i64 %i, i64 %count)
%i.next = add i64 %i, 1
br label %fork
run:
call void %kernel(ptr %table, i64 0, i64 %count)
br label %join
join:
%j = phi i64 [1, %run], [%j.next, %finish]
%is_joining = icmp ult i64 %j, %count
br i1 %is_joining, label %finish, label %end
finish:
%finished = getelementptr [{SLOT_WORDS} x i64], ptr %pool, i64 %j
call void @finish_part(ptr %finished, ptr %kernel, ptr %table, i64 %j, i64 %count)
%j.next = add i64 %j, 1
br label %join
end:
ret void
}}
define void @run_branches(ptr %pool, i64 %threads, ptr %first, ptr %second, ptr %table) noinline {{
%second.threads = lshr i64 %threads, 1
%first.threads = sub i64 %threads, %second.threads
%is_serial = icmp eq i64 %second.threads, 0
br i1 %is_serial, label %serial, label %parallel
serial:
call void %first(ptr %table, i64 0, i64 1, ptr %pool)
call void %second(ptr %table, i64 0, i64 1, ptr %pool)
ret void
parallel:
%slot = getelementptr [{SLOT_WORDS} x i64], ptr %pool, i64 %first.threads
call void @offer_part(ptr %slot, ptr %second, ptr %table, i64 0, i64 %second.threads)
call void %first(ptr %table, i64 0, i64 %first.threads, ptr %pool)
call void @finish_part(ptr %slot, ptr %second, ptr %table, i64 0, i64 %second.threads)
ret void
}}"""


def emit_thread_loop() -> str:
    """``serve_slot(slot)`` runs the parts offered there. After a short spin it sleeps on the slot's lock."""
    declaration, pause, spin_count = _get_spin_wait()
    return f"""{declaration}
define void @serve_slot(ptr %slot) {{
start:
{_format_fields()}
br label %restart
restart:
br label %poll
poll:
%spins = phi i64 [0, %restart], [%spins.next, %spin]
%state = load atomic i64, ptr %slot monotonic, align 8
%is_offered = icmp eq i64 %state, {SlotState.OFFERED}
br i1 %is_offered, label %claim, label %spin
spin:
{pause}
%spins.next = add i64 %spins, 1
%is_spinning = icmp ult i64 %spins, {spin_count}
br i1 %is_spinning, label %poll, label %retire
claim:
%claim.exchange = cmpxchg ptr %slot, i64 {SlotState.OFFERED}, i64 {SlotState.RUNNING} seq_cst seq_cst
%is_claimed = extractvalue {{i64, i1}} %claim.exchange, 1
br i1 %is_claimed, label %run, label %restart
run:
%kernel = load ptr, ptr %kernel.field
%table = load ptr, ptr %table.field
%index = load i64, ptr %index.field
%count = load i64, ptr %count.field
call void %kernel(ptr %table, i64 %index, i64 %count, ptr %slot)
store atomic i64 {SlotState.IDLE}, ptr %slot release, align 8
br label %restart
retire:
%retire.exchange = cmpxchg ptr %slot, i64 {SlotState.IDLE}, i64 {SlotState.ASLEEP} seq_cst seq_cst
%is_asleep = extractvalue {{i64, i1}} %retire.exchange, 1
br i1 %is_asleep, label %sleep, label %restart
sleep:
%acquire = load ptr, ptr %acquire.field
%lock = load ptr, ptr %lock.field
call i32 %acquire(ptr %lock, i32 1)
br label %restart
}}"""
