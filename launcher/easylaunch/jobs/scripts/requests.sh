# A login script may print too, so answers are marked.
answer() { printf '\n@easylaunch %s\n' "$*"; }

# A process group's number may have been reused, so one of its members must also name the attempt.
is_alive() { # ATTEMPT
  # shellcheck disable=SC2009
  [ -f "$place/$1/group" ] && ps -Aww -o pgid= -o args= | grep -q "^ *$(cat "$place/$1/group") .*/$1/"
}

signal() { # NAME ATTEMPT
  ! is_alive "$2" || kill "-$1" -- "-$(cat "$place/$2/group")"
}

missing() { # PATH...
  local index=0 path
  ps -p $$ >/dev/null || exit 1
  for path; do
    [ -e "$path" ] || answer "$index"
    index=$((index + 1))
  done
}

receive() { # VARIABLE...
  for _name; do
    IFS= read -r -d '' "${_name?}" && export "${_name?}" || exit 1
  done
}

# A client may repeat a request, so a second one for the same attempt does nothing.
start() { # ATTEMPT COORDINATOR ARCHIVE
  local old
  mkdir -p "$place" && chmod 700 "$place" && cd "$place" || exit 1
  mkdir "$1" 2>/dev/null || { [ -d "$1" ] && return; } || exit 1
  for old in attempt-*; do
    [ "$old" = "$1" ] || discard "$old"
  done
  printf %s "$3" | base64 -d | tar -xzmof - -C "$1" || { rm -rf "$1"; exit 1; }
  set -m
  nohup bash "$place/$1/host.sh" "$2" >/dev/null 2>&1 </dev/null &
  echo $! >"$1/group"
}

# With FROM, also the log from that byte on.
look() { # ATTEMPT PROCESS [FROM]
  local state=vanished status more=
  ! is_alive "$1" || state=running
  status=$(cat "$place/$1/$2.exit" 2>/dev/null)
  [ -z "$3" ] || more=$(tail -c "+$3" "$place/$1/$2.log" 2>/dev/null | head -c 4194304 | base64 | tr -d '\n')
  answer "$2" "${status:-$state}" "$more"
}

discard() { # ATTEMPT
  signal KILL "$1"
  rm -rf "${place:?}/$1"
}
