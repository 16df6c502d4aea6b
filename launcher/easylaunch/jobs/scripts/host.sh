# A signal goes to the whole process group. These shells outlast it, to write down each exit status.
easylaunch_attempt=$(dirname "$0")
easylaunch_files=$easylaunch_attempt/files
# shellcheck disable=SC2034 # A lone process meets nobody.
easylaunch_coordinator=$1
exec >>"$easylaunch_attempt/${easylaunch_processes[0]}.log" 2>&1 </dev/null
trap : TERM
(
  cd "$directory" 2>/dev/null || cd || exit 2
  easylaunch_prepare
  trap : TERM
  for easylaunch_process in "${easylaunch_processes[@]}"; do
    (
      trap : TERM
      (easylaunch_train) >>"$easylaunch_attempt/$easylaunch_process.log" 2>&1
      echo $? >"$easylaunch_attempt/$easylaunch_process.exit"
    ) &
  done
  until wait; do :; done
)
status=$?
for process in "${easylaunch_processes[@]}"; do
  [ "$status" = 0 ] || echo "$status" >"$easylaunch_attempt/$process.exit"
done
