# A container's first process never gets a signal that it has no handler for, and Python has none while it starts.
# So this shell stays the first process.
trap 'exit 143' TERM
easylaunch_files=$(cd "$(dirname "$0")" && pwd)
easylaunch_start() {
  easylaunch_prepare
  easylaunch_unpack "$(mktemp -d)"
  easylaunch_train
}
easylaunch_supervise "$easylaunch_memory_advice" easylaunch_start
status=$?
# The Job takes 137 for a container that was killed for memory. Any other kill of Python is worth a restart.
exit $((status == 137 ? 69 : status))
