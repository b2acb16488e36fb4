#!/bin/sh
# Route one 4x4 Sudoku on the pocket model. Run it from the repository's root.
set -eu
puzzle='3004
0001
0000
0012'
echo "This Sudoku was picked because the placements disagree on it; on most they agree."
printf '\n%s\n\nAnswer:\n' "$puzzle"
"${1:-dllm-fast}" route "$puzzle" --model pocket --device cpu --examples examples/sudoku.jsonl \
  --template 'Input:\n{input}\nOutput:\n{output}' --gen-length 24 --instruction \
  'Solve each 4x4 Sudoku. Replace every 0 so that each row, each column and each 2x2 box holds the digits 1 to 4.'
