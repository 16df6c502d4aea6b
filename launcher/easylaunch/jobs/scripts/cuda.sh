# Prints the extra that suits this host's NVIDIA GPUs: cuda, cuda12, or nothing if it has none.
# CUDA 13 needs driver 580 and compute capability 7.5, and CUDA 12 needs driver 525. It fails for an older driver.
easylaunch_cuda_extra() { # ROOT
  local driver capability
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep '^[0-9]') ||
    driver=$(cat "$1/sys/module/nvidia/version" 2>/dev/null) || :
  driver=${driver%%$'\n'*}
  if [ -z "$driver" ]; then
    [ ! -e "$1/dev/nvidiactl" ] || echo cuda12 # It runs on newer drivers too.
    return 0
  fi
  capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep '^[0-9]' | tr -d '.\r' |
    sort -n | sed -n 1p) || :
  if [ "${driver%%.*}" -lt 525 ]; then
    echo "The NVIDIA driver is $driver, and JAX needs 525 or later." >&2
    return 1
  elif [ "${driver%%.*}" -lt 580 ] || [ "${capability:-75}" -lt 75 ]; then
    echo cuda12
  else
    echo cuda
  fi
}
