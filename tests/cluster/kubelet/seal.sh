#!/usr/bin/env bash
# Runs a command in network, mount, process, host name, IPC and cgroup namespaces of its own. A kubelet started in
# there sees none of the machine's interfaces, containers or kernel settings, and nothing is left when the command ends.
# Needs root and cgroup v1.
set -euo pipefail
hierarchies="blkio cpu cpuacct cpuset devices freezer memory pids"

enter() {
  local created=() hierarchy current
  for hierarchy in $hierarchies; do
    current=/sys/fs/cgroup/$hierarchy$(awk -F: -v name="$hierarchy" '$2 == name { print $3 }' /proc/self/cgroup)
    mkdir "$current/podledger-test-$$"
    created+=("$current/podledger-test-$$")
    # A new cpuset has no processors and no memory until it is given its parent's.
    if [[ $hierarchy == cpuset ]]; then
      cp "$current/cpuset.cpus" "$current/cpuset.mems" "${created[-1]}/"
    fi
  done
  local status=0 group scratch
  scratch=$(mktemp -d)
  (
    # Nothing may start outside any of the groups.
    for group in "${created[@]}"; do
      echo "$BASHPID" >"$group/cgroup.procs" || exit
    done
    exec unshare --cgroup --ipc --mount --net --pid --uts --mount-proc --kill-child \
      env PODLEDGER_TEST_SEALED=1 TMPDIR="$scratch" "$0" "$@"
  ) &
  # unshare ignores gentler signals, and its death ends every process inside.
  trap 'kill -KILL $! 2>/dev/null || true' HUP INT TERM
  wait $! || status=$?
  # The kernel takes a moment to empty a group whose processes were killed.
  for _ in {1..60}; do
    find "${created[@]}" -depth -type d -delete 2>/dev/null && break
    sleep 0.25
  done
  rm -rf --one-file-system "$scratch"
  exit "$status"
}

furnish() {
  local directory hierarchy
  hostname sealed
  for directory in /run /var/lib /var/log /sys/fs/cgroup; do
    mount -t tmpfs sealed "$directory"
  done
  for hierarchy in $hierarchies; do
    mount --mkdir -t cgroup -o "$hierarchy" sealed "/sys/fs/cgroup/$hierarchy"
    # Only a hierarchy's true root has this file.
    [[ ! -e /sys/fs/cgroup/$hierarchy/release_agent ]]
  done
  # No namespace covers these, and a kubelet writes them unless they have its values already.
  while read -r setting value; do
    echo "$value" >"/run/${setting//\//.}"
    mount --bind "/run/${setting//\//.}" "/proc/sys/$setting"
  done <<SETTINGS
kernel/keys/root_maxbytes 25000000
kernel/keys/root_maxkeys 1000000
kernel/panic 10
kernel/panic_on_oops 1
vm/overcommit_memory 1
vm/panic_on_oom 0
SETTINGS
  ip -batch - <<LINKS
link set lo up
link add pods up type bridge
address add 10.244.0.1/24 dev pods
route add 10.96.0.0/16 dev pods
LINKS
}

# Only the first process of a new process namespace may change mounts and links.
[[ $$ == 1 && -n ${PODLEDGER_TEST_SEALED:-} ]] || enter "$@"
furnish
"$@"
