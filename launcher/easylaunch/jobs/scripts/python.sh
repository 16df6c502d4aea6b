easylaunch_fail() {
  printf 'error: %s\n' "$1" >&2
  exit 2 # After which no job is started again.
}

easylaunch_use() { # PYTHON
  easylaunch_python=$(command -v -- "$1") || easylaunch_fail "there is no $1 on this host. Set submit.python."
}
