# Through uv, which also fetches Python: that of a TPU VM is too old.
easylaunch_install() { # FOLDER PYTHON_VERSION EXTRAS PIN...
  local uv pause cuda='' environment extras="$3" wheel=("$easylaunch_files"/easylaunch-*.whl)
  [ "${JAX_PLATFORMS:-}" = cpu ] || cuda=$(easylaunch_cuda_extra /) ||
    easylaunch_fail "this host's NVIDIA driver is older than 525. Update it, or put JAX_PLATFORMS=cpu in submit.env."
  extras=$cuda${cuda:+${extras:+,}}$extras
  environment=$1/python$2${cuda:+-$cuda} # After a driver update, two CUDA plugins must not meet in one environment.
  uv=$(command -v uv || echo "$1/uv/bin/uv")
  easylaunch_python=$environment/bin/python
  for pause in 0 2 10; do # A spot slice installs again after each preemption, so a hiccup must not end the job.
    sleep "$pause"
    { [ -x "$uv" ] || python3 -m pip install --quiet --upgrade --target "$1/uv" uv; } &&
      "$uv" venv --quiet --allow-existing --python "$2" "$environment" &&
      "$uv" pip install --quiet --compile-bytecode --python "$easylaunch_python" \
        --reinstall-package easylaunch "${wheel[0]}${extras:+[$extras]}" "${@:4}" &&
      return
  done
  easylaunch_fail "the install has failed, as the log shows. Mend that in submit.setup, or set submit.python."
}
