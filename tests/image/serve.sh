#!/usr/bin/env bash
# Runs an image that scripts/test-image has unpacked, the way a container engine would: as process 1,
# with its own user and variables, a read-only root and a network of its own. Then it calls the server.
#
#   tests/image/serve.sh FOLDER dual-stack|ipv4-only
set -euo pipefail
if [[ $1 != --unshared ]]; then exec unshare --mount --net "$0" --unshared "$@"; fi
image=$2 network=$3
root=$image/root
model=$(dirname "$0")/../data/models/llama-bf16

fail() {
  printf 'FAILED: %s\n' "$*" >&2
  exit 1
}

setting() { jq -r "$1" "$image/config.json"; }
user=$(setting .User)
group=$(awk -F: -v user="$user" '$3 == user { print $4 }' "$root/etc/passwd")
((user > 0 && group > 0)) || fail "the image's user must be a number other than root's, not '$user'"
mapfile -t variables <"$image/env"
mapfile -t entrypoint < <(setting '.Entrypoint[]')
mapfile -t health_check < <(setting '.Healthcheck.Test[1:][]')
in_image=(env -i "${variables[@]}" "$(command -v chroot)" --userspec "$user:$group" "$root")

# The IPv4 address is not 127.0.0.1, so that a server which listens there alone fails.
hosts=(127.0.0.2)
if [[ $network == dual-stack ]]; then
  # With this default, a socket takes both families only if it asks to.
  sysctl --quiet net.ipv6.bindv6only=1
  hosts+=(::1)
else
  sysctl --quiet net.ipv6.conf.{all,default,lo}.disable_ipv6=1
fi
ip link set lo up

mount --bind -o ro "$root" "$root"
mount --rbind /dev "$root/dev"
mount --bind -o ro "$model" "$root/mnt"
# A new volume takes the owner of the image's folder.
for volume in $(setting '.Volumes | keys[]'); do
  mount -t tmpfs -o "$(stat --format uid=%u,gid=%g,mode=%a "$root$volume")" tmpfs "$root$volume"
done

if "${in_image[@]}" "${health_check[@]}" 2>/dev/null; then fail "it is healthy without a server"; fi
unshare --pid --kill-child --mount-proc="$root/proc" \
  "${in_image[@]}" "${entrypoint[@]}" --model /mnt --device cpu &
parent=$!
trap 'kill -KILL $parent 2>/dev/null || true' EXIT
until "${in_image[@]}" "${health_check[@]}" 2>/dev/null; do
  kill -0 $parent 2>/dev/null || fail "the server stopped; its message is above"
  ((SECONDS < 120)) || fail "the health check never passed"
  sleep 0.2
done
echo "ok: health check"

server=$(pgrep --parent $parent)
[[ $(ps -o uid= -p "$server") -eq $user ]] || fail "the server does not run as user $user"
# This write is root's, so nothing but the mount can stop it.
[[ $(LC_ALL=C touch "/proc/$server/root/written" 2>&1) == *'Read-only file system' ]] ||
  fail "the server's root is not read-only"
# shellcheck disable=SC2016 # The variable is the image's.
"${in_image[@]}" sh -c 'mkdir "$HF_HOME/hub"' || fail "the user cannot write to HF_HOME"
echo "ok: user $user, a read-only root and a writable cache"

for host in "${hosts[@]}"; do
  exec 3<>"/dev/tcp/$host/8000"
  printf 'GET /v1/models HTTP/1.0\r\n\r\n' >&3
  [[ $(head -1 <&3) == *' 200 '* ]] || fail "HTTP does not answer at $host"
  echo "ok: HTTP at $host"
  [[ $host != *:* ]] || host=[$host]
  env -u NIBBLE_API_KEY no_proxy='*' "$root/opt/nibble/deploy/smoke.sh" "$host:50051"
done

kill -TERM "$server"
wait $parent || fail "the server exited with $? after SIGTERM"
echo "ok: stop"
