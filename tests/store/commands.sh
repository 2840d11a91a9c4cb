#!/usr/bin/env bash
# pcoord serve, get, set, keys and barrier, as a shell script uses them.
set -euo pipefail

command=$1
pcoord() { "$command" "$@"; }
scratch=$(mktemp -d)
cd "$scratch"
unset PCOORD_STORE PCOORD_TOKEN RANK WORLD_SIZE

same() {
  [ "$1" = "$2" ] || { echo "line ${BASH_LINENO[0]}: got '$1', not '$2'" >&2 && exit 1; }
}

# fails TEXT ARGS...: pcoord ARGS fails with one line that holds TEXT.
fails() {
  local text=$1 said
  shift
  if said=$(pcoord "$@" 2>&1) || [[ $said != *"$text"* || $said == *$'\n'* ]]; then
    echo "line ${BASH_LINENO[0]}: expected a failure with '$text', got '$said'" >&2
    exit 1
  fi
}

fails "--store <ADDRESS> (or set PCOORD_STORE)" get key
fails "(or set RANK) --world-size <WORLD_SIZE> (or set WORLD_SIZE)" barrier name
PCOORD_STORE="" fails "PCOORD_STORE" get key

echo secret >token
mkfifo address
"$command" serve 127.0.0.1:0 --token-file token --max-value 1k >address &
server=$!
trap 'kill $server 2>/dev/null || true; rm -rf "$scratch"' EXIT
read -r PCOORD_STORE <address
export PCOORD_STORE

fails "needs a token" keys
PCOORD_TOKEN=other fails "wrong token" keys
same "$(pcoord keys --token-file token)" ""
printf %-4096s secret >longest
pcoord keys --token-file longest
echo >>longest
fails "4096 bytes" keys --token-file longest
for saved in '\xef\xbb\xbfsecret\r\n' 'secret \n \n' secret; do
  printf %b "$saved" >edited
  pcoord keys --token-file edited
  PCOORD_TOKEN=$(cat edited) pcoord keys
done
PCOORD_TOKEN=" " fails "wrong token" keys
printf '\xef\xbb\xbf\r\n' >edited
fails "is empty" keys --token-file edited
printf '\xff\xfes\0' >edited
fails "not UTF-8" keys --token-file edited
export PCOORD_TOKEN=secret

pcoord get run/late >late &
getter=$!
pcoord set run/late -5
wait $getter
same "$(cat late)" -5

printf 'a\0b\n' >binary
pcoord set run/binary <binary
pcoord get run/binary | cmp - binary
pcoord set $'odd\nkey' ""
same "$(pcoord keys)" $'odd\\nkey\nrun/binary\nrun/late'
same "$(pcoord keys run/l)" run/late
same "$(pcoord keys --job another)" ""

fails 'key "absent" is not set' get absent --no-wait
fails 'key "absent"' get absent --timeout 1s
head -c 1025 /dev/zero >large
fails "the limit is 1024" set key <large

# Ranks come and go with each command, and the same name serves again.
script() { for _ in 1 2 3; do RANK=$1 WORLD_SIZE=3 pcoord barrier step; done; }
script 0 &
first=$!
script 1 &
second=$!
script 2
wait $first
wait $second
fails "ranks 0, 2-3 of 4" barrier step --rank 1 --world-size 4 --timeout 1s
fails "rank 4" barrier step --rank 4 --world-size 4

fails "in use" serve "$PCOORD_STORE"
fails "no port" serve 127.0.0.1
fails "nowhere" serve 127.0.0.1:0 --token-file nowhere
fails "is empty" serve 127.0.0.1:0 --token-file /dev/null
fails "4096 bytes" serve 127.0.0.1:0 --token-file /dev/zero
fails "--max-value" serve 127.0.0.1:0 --max-value much

kill -TERM $server
wait $server

# A command says that it is waiting for its server, well before its timeout.
mkfifo complaints
"$command" keys --timeout 1h 2>complaints &
waiting=$!
read -r complaint <complaints
kill $waiting
[[ $complaint == *"nothing is listening"*"trying again"* ]]
