trap 'exit 143' TERM # A container's first process ignores it otherwise.
easylaunch_files=$(cd "$(dirname "$0")" && pwd)
easylaunch_prepare
easylaunch_unpack "$(mktemp -d)"
easylaunch_train
