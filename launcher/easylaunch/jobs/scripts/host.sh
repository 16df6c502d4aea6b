# These shells outlast a signal, to write down each exit status.
easylaunch_attempt=$(dirname "$0")
easylaunch_files=$easylaunch_attempt/files
# shellcheck disable=SC2034 # A lone process meets nobody.
easylaunch_coordinator=$1
exec >>"$easylaunch_attempt/${easylaunch_processes[0]}.log" 2>&1 </dev/null
(
  cd "$directory" 2>/dev/null || cd || exit 2
  easylaunch_prepare
  easylaunch_children=()
  for easylaunch_process in "${easylaunch_processes[@]}"; do
    (
      exec >>"$easylaunch_attempt/$easylaunch_process.log" 2>&1
      status=0
      easylaunch_supervise "$easylaunch_memory_advice" easylaunch_train || status=$?
      echo "$status" >"$easylaunch_attempt/$easylaunch_process.exit"
    ) &
    easylaunch_children+=($!)
  done
  easylaunch_wait "${easylaunch_children[@]}" || :
) &
easylaunch_wait $!
status=$?
for process in "${easylaunch_processes[@]}"; do
  [ "$status" = 0 ] || echo "$status" >"$easylaunch_attempt/$process.exit"
done
