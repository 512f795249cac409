#!/usr/bin/env bash
# sandbox.sh COMMAND...: runs it as root in namespaces of its own, with no network but loopback. Whatever it starts
# ends with it. The root file system and the kernel's settings are read-only; the temporary and the current folder are
# writable, and /etc, /run, /var/lib and /var/log are private. On a machine with cgroups v1 it gets groups of its own.
set -euo pipefail

# One line for each cgroup v1 hierarchy: its mount point, its mount options, and this process's group in it.
hierarchies() {
    local number controllers group point
    while IFS=: read -r number controllers group; do
        point=/sys/fs/cgroup/${controllers#name=}
        if [ "$number" != 0 ] && [ -d "$point" ]; then
            echo "$point ${controllers/#name=/none,name=} ${group%/}"
        fi
    done </proc/self/cgroup
}

remove_groups() {
    local group
    for group in "${groups[@]}"; do
        # The kernel lets go of a group a moment after its last process has died.
        for _ in {1..100}; do
            find "$group" -depth -type d -delete 2>/dev/null && continue 2
            sleep 0.1
        done
        echo "sandbox.sh: could not remove $group" >&2
    done
}

outside() {
    local point options parent group
    groups=()
    trap remove_groups EXIT
    while read -r point options parent; do
        group=$point$parent/modelyard-test-$$
        mkdir "$group"
        groups+=("$group")
        if [ -e "$group/cpuset.cpus" ]; then
            cat "$point$parent/cpuset.cpus" >"$group/cpuset.cpus"
            cat "$point$parent/cpuset.mems" >"$group/cpuset.mems"
        fi
    done < <(hierarchies)
    (
        for group in "${groups[@]}"; do
            echo "$BASHPID" >"$group/cgroup.procs"
        done
        exec setpriv --pdeathsig KILL unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child \
            --mount-proc --propagation private "$0" --inside "$@"
    )
}

mount_sys() {
    local own point options
    own=$(hierarchies)
    # A new sysfs shows this namespace's network devices.
    mount -t sysfs sysfs /sys
    mount -o remount,bind,ro /sys
    if [ -n "$own" ]; then
        mount -t tmpfs tmpfs /sys/fs/cgroup
        while read -r point options _; do
            mkdir "$point"
            mount -t cgroup -o "$options" cgroup "$point"
        done <<<"$own"
    fi
}

inside() {
    local folder
    for folder in "${TMPDIR:-/tmp}" "$PWD"; do
        mount --rbind "$folder" "$folder"
    done
    cd "$PWD"
    mount_sys
    # The settings under net/ belong to the network namespace, and stay writable.
    mount --bind /proc/sys/net /proc/sys/net
    mount --rbind /proc/sys /proc/sys
    mount -o remount,bind,ro /proc/sys
    for folder in /run /var/lib /var/log; do
        mount -t tmpfs -o mode=755 tmpfs "$folder"
    done
    mkdir -p /run/etc/{changes,work}
    mount -t overlay -o lowerdir=/etc,upperdir=/run/etc/changes,workdir=/run/etc/work overlay /etc
    mount -o remount,bind,ro /
    # kubelet's mounts have to reach containers. The namespace began private, so none reaches the host.
    mount --make-rshared /

    hostname sandbox
    rm -f /etc/hosts /etc/resolv.conf
    echo "127.0.0.1 localhost sandbox" >/etc/hosts
    echo "nameserver 127.0.0.1" >/etc/resolv.conf
    ip link set lo up
    unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY

    # Not exec: as process 1 this shell collects orphans.
    MODELYARD_TEST_SANDBOX=1 "$@"
    exit
}

PATH=$PATH:/usr/sbin:/sbin
if [ "${1:?usage: sandbox.sh COMMAND...}" = --inside ]; then
    inside "${@:2}"
else
    outside "$@"
fi
