import typer

from dllm_fast.formats.tables import Table, show


def command() -> None:
    """List devices and backends, and check each against the reference."""
    import torch

    from dllm_fast.evaluation import environment
    from dllm_fast.ops.backends import BACKENDS, get_backend
    from dllm_fast.ops.selfcheck import find_fault

    gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    devices, rows, sound = [torch.device("cpu"), *gpus], [], True
    for backend in BACKENDS:
        usable, reason = [], ""
        for device in devices:
            try:
                get_backend(backend, device)
                usable.append(device)
            except ValueError as error:
                reason = str(error)
        if not usable:
            rows.append((backend, "", f"unavailable: {reason}"))
        for device in usable:
            fault = find_fault(backend, device)
            rows.append((backend, str(device), "ok" if fault is None else f"MISMATCH: {fault}"))
            sound &= fault is None

    title = ", ".join(f"{name} {value}" for name, value in environment.versions().items() if value)
    notes = [f"{device}: {environment.device_name(device)}" for device in devices]
    show(Table(title, ("Backend", "Device", "Result"), rows, notes))
    raise typer.Exit(0 if sound else 1)
