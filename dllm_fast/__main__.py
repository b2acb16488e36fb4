from dllm_fast.cli import main

main()
