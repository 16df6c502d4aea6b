easylaunch_start() {
  easylaunch_prepare
  easylaunch_train
}

# srun hides the status of the task that failed first, so each writes down its own.
easylaunch_task() { # ATTEMPT COORDINATOR MEMORY_ADVICE
  local easylaunch_log="$easylaunch_files/logs/$1-$SLURM_PROCID" easylaunch_coordinator=$2 status
  exec >>"$easylaunch_log.log" 2>&1 </dev/null
  easylaunch_supervise "$3" easylaunch_start
  status=$?
  echo "$status" >"$easylaunch_log.exit"
  [ "$status" = 75 ] || return "$status" # After 75 the others may still be saving, so srun must not kill them.
}

say() { echo "$(date '+%F %T') $*"; }
give_up() { say "submit.max_restarts is used up."; exit 75; }

exec >>"$easylaunch_files/logs/job.log" 2>&1 || exit 2
cd "$directory" || exit 2
attempt=${SLURM_RESTART_COUNT:-0}
[ ! -e "$easylaunch_files/cancelled" ] || exit 0
[ "$attempt" -le "$max_restarts" ] || give_up

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
say "Attempt $attempt starts on $SLURM_JOB_NODELIST."
trap : USR1 TERM # Slurm signals the tasks itself, and srun would answer TERM by killing them.
logged=$(wc -c <"$easylaunch_files/logs/job.log")
srun --kill-on-bad-exit=1 --export=ALL ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  bash -c "$(declare -f easylaunch_{fail,use,prepare,train,wait,oom_kills,supervise,start,task}); easylaunch_task \"\$@\"" \
  task "$attempt" "${address:-$first}:$((61440 + SLURM_JOB_ID % 4096))" "$easylaunch_memory_advice"

# Some clusters kill a whole task for its memory, shell and all. Then only Slurm's own message says why.
slurm_reports_oom() {
  tail -c "+$((logged + 1))" "$easylaunch_files/logs/job.log" |
    grep -qiE 'oom[-_]kill|out of memory|exceeded (job |step )?memory limit'
}

is_finished=true
for ((process = 0; process < processes; process++)); do
  status=$(cat "$easylaunch_files/logs/$attempt-$process.exit" 2>/dev/null)
  [ "$status" != 0 ] || continue
  is_finished=false
  if [[ -n $status && " $restarted " != *" $status "* ]]; then
    say "Process $process has exited with $status, so the job is not requeued." \
      "$(tail -n 1 "$easylaunch_files/logs/$attempt-$process.log")"
    exit "$status"
  fi
  if [[ ${status:-137} = 137 ]] && slurm_reports_oom; then
    echo 1 >"$easylaunch_files/logs/$attempt-$process.exit"
    say "Slurm has killed a task that ran out of host memory (RAM), so the job is not requeued." \
      "$easylaunch_memory_advice"
    exit 1
  fi
done
if $is_finished || [ -e "$easylaunch_files/cancelled" ]; then exit 0; fi
[ "$attempt" -lt "$max_restarts" ] || give_up
# Slurm requeues a preempted job itself, and a requeue would undo scancel.
requeue() {
  state=$(squeue --noheader --all --states=all --jobs="$SLURM_JOB_ID" --format='%T %r') || return
  case $state in RUNNING* | *TimeLimit*) say "Requeueing." && scontrol requeue "$SLURM_JOB_ID" ;; esac
}
for pause in 1 3 9 27 0; do # A busy controller times out.
  requeue && exit 75
  sleep "$pause"
done
say "Slurm has not taken the requeue. Submit the run again."
exit 75
