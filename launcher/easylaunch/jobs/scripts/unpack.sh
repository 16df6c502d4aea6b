# Puts the submitted code ahead of any easylaunch that the host has.
easylaunch_unpack() { # FOLDER
  "$easylaunch_python" -m zipfile -e "$easylaunch_files"/easylaunch-*.whl "$1" ||
    easylaunch_fail "easylaunch cannot be unpacked on this host."
  export PYTHONPATH="$1${PYTHONPATH:+:$PYTHONPATH}"
}
