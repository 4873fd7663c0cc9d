# Runs ./command at most once, and leaves its exit code and output in ./record. Running this again
# only waits for that. The caller's stream carries progress, and may be lost at any moment.
#   $1  bytes of stdout that the caller has seen
#   $2  reads of stdout to pass on
#   $3  seconds after which the command is stopped, even if the caller is gone
cd "${0%/*}" || exit 70
spool=$PWD
trap : HUP PIPE
: >>stdout
tail -c "+$(($1 + 1))" -f -s 0.1 --pid=$$ stdout 2>/dev/null | dd bs=65536 count="$2" 2>/dev/null &

exec 9>>lock >/dev/null 2>&1
flock 9 || exit 71
mkdir started || exit 0

# A task keeps a Fly sprite awake while no socket is attached.
task() {
  [ ! -S /.sprite/api.sock ] || curl -sm 5 --unix-socket /.sprite/api.sock -X "$1" "http://sprite/v1/tasks$2" \
    -H 'Content-Type: application/json' -d "{\"name\":\"${spool##*/}\",\"expire\":\"5m\"}"
}

kill_command() {
  [ ! -s pid ] || kill -KILL "-$(cat pid)"
  for file in $(grep -lzxF "RUN_AGENT_SPOOL=$spool" /proc/[0-9]*/environ); do
    file=${file#/proc/}
    kill -KILL "${file%/environ}"
  done
}

watch() {
  task POST ""
  ticks=0
  until [ -e stop ] || [ "$ticks" -ge $(($1 * 5)) ]; do
    sleep 0.2
    ticks=$((ticks + 1))
    [ $((ticks % 300)) -ne 0 ] || task PUT "/${spool##*/}"
  done
  : >stopped
  while :; do
    kill_command
    sleep 0.2
  done
}

# Input arrives as numbered files. A marker with no file is its end.
feed() {
  n=0
  while :; do
    until [ -e "input.$n.ready" ]; do sleep 0.05; done
    cat "input.$n" || return
    n=$((n + 1))
  done
}

feeder=
if [ ! -e input ]; then
  mkfifo input
  feed >input 9>&- &
  feeder=$!
fi
watch "$3" 9>&- &
watcher=$!
# Through pipes, since a command that opens /dev/stdout would cut a file short.
mkfifo out err
cat out >>stdout 9>&- &
drains=$!
cat err >stderr 9>&- &
drains="$drains $!"
(RUN_AGENT_SPOOL=$spool exec setsid -w sh ./command <input >out 2>err 9>&-)
code=$?
kill $watcher $feeder
kill_command
# A process that escaped may hold a pipe open.
{ sleep 5 && kill $drains; } 9>&- &
wait $drains
kill $!
task DELETE "/${spool##*/}"

if [ -e stopped ]; then code=stopped; fi
if [ -L /work/output ]; then output=other
elif [ -f /work/output ]; then output=file
elif [ -e /work/output ]; then output=other
else output=none
fi
out=$(wc -c <stdout) err=$(wc -c <stderr)
{ echo "$code $out $err $output" && head -c "$out" stdout && head -c "$err" stderr; } >record.part &&
  mv record.part record
