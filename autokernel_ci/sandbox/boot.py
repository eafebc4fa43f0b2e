"""The two helper processes of a sandbox. They import little, and only from the standard library.

    judge -> supervisor -> [bwrap ->] init -> the command

The supervisor stays outside, and ends everything below it when the judge says so or dies. Init is
PID 1 inside: it gives up every privilege, starts the command and reaps orphans.
"""

import contextlib
import ctypes
import errno
import fcntl
import marshal
import os
import resource
import select
import signal
import struct
import sys
import time
from collections.abc import Sequence

CLONE_NEWNS, CLONE_NEWUTS, CLONE_NEWIPC = 0x20000, 0x4000000, 0x8000000
CLONE_NEWUSER, CLONE_NEWPID, CLONE_NEWNET = 0x10000000, 0x20000000, 0x40000000
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC = 1, 2, 4, 8
MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 0x20, 0x1000, 0x4000, 0x40000
MNT_DETACH = 2
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_SECCOMP, PR_CAPBSET_DROP = 1, 4, 22, 24
PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 36, 38
AF_INET, AF_VSOCK, SOCK_DGRAM, SIOCSIFFLAGS, IFF_UP = 2, 40, 2, 0x8914, 1

# The audit architecture, then the numbers of seccomp, socket, clone, unshare and add_key.
SYSCALLS = {"x86_64": (0xC000003E, 317, 41, 56, 272, 248), "aarch64": (0xC00000B7, 277, 198, 220, 97, 217)}
IO_URING_SETUP, CLONE3 = 425, 435

libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *args: str | bytes | int | None) -> int:
    """A libc function, with its failure as an exception."""
    words = [ctypes.c_ulong(a) if isinstance(a, int) else a and os.fsencode(a) for a in args]
    result = getattr(libc, name)(*words)
    if result == -1:
        code = ctypes.get_errno()
        paths = ", ".join(a for a in args if isinstance(a, str))
        raise OSError(code, f"{name}({paths}): {os.strerror(code)}")
    return result


def prctl(option: int, value: int, extra: int = 0) -> None:
    if sys.platform == "linux":
        call("prctl", option, value, extra, 0, 0)


class ProcessTree:
    """Follows a process's descendants. It reads each process's parent once, so a poll is cheap."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._known: set[int] = set()
        self._members: set[int] = set()

    def poll(self) -> set[int]:
        names = os.listdir("/proc") if os.path.isdir("/proc") else []
        alive = {int(name) for name in names if name.isdigit()}
        self._members &= alive
        children: dict[int, list[int]] = {}
        for pid in alive - self._known:
            try:
                with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                    parent = int(file.read().rpartition(b")")[2].split()[1])
            except (OSError, IndexError):
                alive.remove(pid)
            else:
                children.setdefault(parent, []).append(pid)
        queue = [self._root, *self._members]
        while queue:
            found = children.pop(queue.pop(), [])
            self._members.update(found)
            queue += found
        # A process whose parent vanished during the scan is read again, under its new parent.
        unsure = {pid for parent, pids in children.items() if parent and parent not in alive for pid in pids}
        self._known = alive - unsure
        return set(self._members)


def enter_pid_namespace() -> None:
    """Make the next child PID 1, by way of a user namespace if this process lacks the right."""
    try:
        call("unshare", CLONE_NEWPID)
    except PermissionError:
        uid, gid = os.geteuid(), os.getegid()
        call("unshare", CLONE_NEWUSER | CLONE_NEWPID)
        for name, text in ("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1"):
            if os.path.exists(f"/proc/self/{name}"):
                with open(f"/proc/self/{name}", "w") as file:
                    file.write(text)


def mount_points() -> list[str]:
    with open("/proc/self/mountinfo", "rb") as file:
        escaped = {line.split(b" ")[4] for line in file}
    return sorted(os.fsdecode(path.decode("unicode_escape").encode("latin-1")) for path in escaped)


def restrict(target: str, flags: int) -> None:
    """Add flags to one mount. A user namespace may not clear those that it already has."""
    kept = os.statvfs(target).f_flag & (MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC)
    try:
        call("mount", None, target, None, MS_REMOUNT | MS_BIND | kept | flags, None)
    except OSError:
        if flags & MS_RDONLY and not kept & MS_RDONLY:
            raise


def bind(source: str, target: str, flags: int, mounted: Sequence[str]) -> None:
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
    elif not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.close(os.open(target, os.O_CREAT | os.O_WRONLY))
    call("mount", source, target, None, MS_BIND | MS_REC, None)
    restrict(target, flags)
    for point in mounted:  # the flags do not reach the mounts below by themselves
        if point.startswith(source + "/") and os.path.exists(below := target + point[len(source) :]):
            restrict(below, flags)


def build_root(mounts: Sequence[Sequence[str]]) -> None:
    """Carry out the mount plan on an empty root, and leave the old one behind."""
    call("mount", None, "/", None, MS_REC | MS_PRIVATE, None)
    mounted = mount_points()
    # The new root is put together over a folder that the plan takes nothing from.
    root = next(path for path in ("/dev/pts", "/dev/mqueue", "/media", "/mnt") if os.path.isdir(path))
    plain = MS_NOSUID | MS_NODEV
    binds = {"read": plain | MS_RDONLY, "write": plain, "copy": plain, "device": MS_NOSUID | MS_RDONLY}
    call("mount", "tmpfs", root, "tmpfs", plain, "mode=755")
    for kind, path, source in mounts:
        target = root + path
        if kind in binds:
            bind(source, target, binds[kind], mounted)
        elif kind == "link":
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.symlink(source, target)
        elif kind == "terminals":
            os.makedirs(f"{target}/pts")
            with contextlib.suppress(OSError):  # few programs need one
                call("mount", "devpts", f"{target}/pts", "devpts", MS_NOSUID, "newinstance,ptmxmode=666")
        else:
            os.makedirs(target, exist_ok=True)
            if kind == "proc":
                call("mount", "proc", target, "proc", plain | MS_NOEXEC, None)
            else:
                call("mount", "tmpfs", target, "tmpfs", plain, "mode=755")
    os.mkdir(f"{root}/.old")
    call("pivot_root", root, f"{root}/.old")
    os.chdir("/")
    call("umount2", "/.old", MNT_DETACH)
    os.rmdir("/.old")
    for path in sealed_last(mounts):
        restrict(path, MS_RDONLY)


def sealed_last(mounts: Sequence[Sequence[str]]) -> list[str]:
    """The folders that stay writable until the mount points in them have been made."""
    return ["/", *(path for kind, path, _ in mounts if kind in ("empty", "copy"))]


def start_loopback() -> None:
    handle = call("socket", AF_INET, SOCK_DGRAM, 0)
    with contextlib.suppress(OSError):  # gVisor starts it by itself, and lacks this request
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.close(handle)


def drop_privileges() -> None:
    for capability in range(64):
        with contextlib.suppress(OSError):  # unknown to this kernel, or dropped by bubblewrap
            prctl(PR_CAPBSET_DROP, capability)
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    call("capset", ctypes.addressof(header), ctypes.addressof(sets))
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    prctl(PR_SET_DUMPABLE, 0)  # /proc/1/exe and /proc/1/fd would lead out of the sandbox


def filter_syscalls(is_agent: bool) -> None:
    """Refuse what namespaces leave open: keyrings, sockets to a hypervisor, new user namespaces.

    An agent program may make a user namespace for a sandbox of its own. Our mounts stay locked in it.
    """
    if os.uname().machine not in SYSCALLS:
        return
    arch, seccomp, socket, clone, unshare, add_key = SYSCALLS[os.uname().machine]
    load, equal, at_least, has_bits, finish = 0x20, 0x15, 0x35, 0x45, 0x06
    allow = (finish, 0, 0, 0x7FFF0000)
    refuse, absent = ((finish, 0, 0, 0x50000 | code) for code in (errno.EPERM, errno.ENOSYS))
    program = [(load, 0, 0, 4), (equal, 1, 0, arch), absent]
    program += [(load, 0, 0, 0), (at_least, 0, 1, 0x40000000), absent]  # x32 numbers
    # The arguments of clone3 and io_uring are out of a filter's sight. On ENOSYS, libc uses clone.
    for number in add_key, add_key + 1, add_key + 2, IO_URING_SETUP, CLONE3:
        program += [(equal, 0, 1, number), absent]
    user_namespaces = [] if is_agent else [(number, has_bits, CLONE_NEWUSER) for number in (clone, unshare)]
    for number, test, value in (socket, equal, AF_VSOCK), *user_namespaces:
        program += [(equal, 0, 4, number), (load, 0, 0, 16), (test, 0, 1, value), refuse, allow]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    try:  # with SPEC_ALLOW, or kernels before 5.16 turn on mitigations that would skew timings
        call("syscall", seccomp, 1, 4, ctypes.addressof(header))
    except OSError:
        with contextlib.suppress(OSError):
            prctl(PR_SET_SECCOMP, 2, ctypes.addressof(header))


def exit_status(status: int) -> int:
    code = os.waitstatus_to_exitcode(status)
    return 128 - code if code < 0 else code


def init(
    argv: Sequence[str], cwd: str, ready: int, pass_fds: Sequence[int], isolated: bool, is_agent: bool
) -> int:
    """Start the command, say so on `ready`, and wait for it."""
    if isolated:
        drop_privileges()
        filter_syscalls(is_agent)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.chdir(cwd)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(ready, False)
    command = os.posix_spawnp(argv[0], list(argv), os.environ, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
    for fd in pass_fds:
        os.close(fd)
    os.write(ready, b"!")
    os.close(ready)
    while True:
        pid, status = os.wait()
        if pid == command:
            return exit_status(status)


def bubblewrap_options(mounts: Sequence[Sequence[str]], network: bool) -> list[str]:
    options = ["--unshare-net"] * (not network)
    options += ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--as-pid-1"]
    options += ["--die-with-parent", "--cap-drop", "ALL", "--chdir", "/"]
    if os.geteuid() == 0:
        options += ["--cap-add", "CAP_SETPCAP"]  # for init to empty the bounding set, and then give up
    with_source = {"read": "--ro-bind", "write": "--bind", "device": "--dev-bind", "link": "--symlink"}
    with_source["copy"] = with_source["write"]
    for kind, path, source in mounts:
        if kind in with_source:
            options += [with_source[kind], source, path]
        else:
            options += [{"proc": "--proc", "terminals": "--dev"}.get(kind, "--tmpfs"), path]
    for path in sealed_last(mounts):
        options += ["--remount-ro", path]
    return options


def wait_for_the_end(child: int, judge: int) -> int:
    """Return the exit status once the sandbox ends, or the judge writes to stdin, closes it or dies."""
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, lambda *_: None)
    while os.getppid() == judge:  # a fork of the judge may hold the pipe open after its death
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == child:
            return exit_status(status)
        if not pid:
            readable = select.select([0, woken], [], [], 0.5)[0]
            if 0 in readable or (readable and set(os.read(woken, 256)) - {signal.SIGCHLD}):
                break
    return 128 + signal.SIGKILL


def kill_descendants(group: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    while True:
        for pid in ProcessTree(os.getpid()).poll():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        time.sleep(0.005)


def keep() -> int:
    """Read the plan from stdin, start the sandbox, and outlive it."""
    plan = marshal.load(sys.stdin.buffer)
    method, job = plan["method"], plan["job"]
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # daemons stay descendants, with or without a namespace
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if method == "unshare":
        enter_pid_namespace()
    child = os.fork()
    if child == 0:
        os.setsid()
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
            file.write("1000")  # if memory runs out between two polls, the kernel picks the sandbox
        if method == "bubblewrap":
            inside = [*helper_command(), marshal.dumps(job).hex()]
            options = bubblewrap_options(plan["mounts"], network=job["is_agent"])
            os.execv(plan["bwrap"], ["bwrap", *options, "--", *inside])
        if method == "unshare":
            call("unshare", CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWUTS)
            if not job["is_agent"]:
                call("unshare", CLONE_NEWNET)
                start_loopback()
            build_root(plan["mounts"])
        return init(**job)
    try:
        for fd in job["ready"], *job["pass_fds"]:
            os.close(fd)
        return wait_for_the_end(child, plan["judge"])
    finally:
        kill_descendants(child)
        if plan["stage"]:
            import shutil  # not at the top, where every start would pay for it

            shutil.rmtree(plan["stage"], ignore_errors=True)


def helper_command() -> list[str]:
    """Runs `main` from cached bytecode, without the package's `__init__`, which imports torch."""
    folder = os.path.dirname(__file__)
    code = f"import sys; sys.path.append({folder!r}); import boot; boot.main()"
    return [sys.executable, "-I", "-S", "-B", "-c", code]


def main() -> None:
    """Be init if there is a job in the arguments, and otherwise the supervisor."""
    try:
        os._exit(init(**marshal.loads(bytes.fromhex(sys.argv[1]))) if sys.argv[1:] else keep())
    except OSError as error:
        sys.exit(str(error))
