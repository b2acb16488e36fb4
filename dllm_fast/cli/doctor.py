"""`dllm-fast doctor`: checks each backend, and each way to run a model, on this machine."""

import typer

import dllm_fast
from dllm_fast.cli.options import ModelOptions
from dllm_fast.formats.tables import Table, show


def command(*, model: ModelOptions) -> None:
    """Check each backend against the reference and, with --model, each way to run that model."""
    import torch

    from dllm_fast import environment
    from dllm_fast.ops.backends import BACKENDS, get_backend
    from dllm_fast.ops.selfcheck import find_fault

    devices = [torch.device("cpu")]
    rows, sound = [], True
    try:
        environment.usable_device(None)
        devices += [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    except ValueError as error:
        rows.append(("", "cuda", f"UNUSABLE: {error}"))
        sound = False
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
    if model.model is not None:
        sound &= _check_model(model)
    raise typer.Exit(0 if sound else 1)


def _check_model(flags: ModelOptions) -> bool:
    """Print a table of the model's modes, and return whether all of them are sound."""
    from dllm_fast.diagnostics.model_check import check_up

    model = flags.load()
    findings = list(check_up(model))
    rows = []
    for mode, seconds, deviation, same, fault in findings:
        figures = ["", "", ""]
        if seconds is not None:
            figures = [f"{seconds:.3g}", f"{deviation:.1e}", f"{same:.0%}"]
        rows.append((mode, *figures, "ok" if fault is None else f"MISMATCH: {fault}"))
    notes = [
        "Each mode routes one short query. The logits of its packed pass must match a plain "
        "pass's; its later tokens may differ, under a cache or in half precision. Graphs "
        "need a GPU.",
        _defaults(model),
    ]
    columns = ("Mode", "Seconds", "Logit deviation", "Same tokens", "Result")
    print()
    show(Table(f"{model.name}, {model.dtype}, on {model.device}", columns, rows, notes))
    return all(finding.fault is None for finding in findings)


def _defaults(model: "dllm_fast.Model") -> str:
    """Say how the model's prompts are worded and decoded unless the user chooses."""
    if not model.chat:
        advice = "; if it was tuned to chat, give --chat" if model.tokenizer.chat_template else ""
        return f"It is taken for a base model, so prompts use no chat template{advice}."
    blocks = model.block_length and f" Long answers are decoded in blocks of {model.block_length}."
    return f"It is taken for a chat model, so prompts use its chat template.{blocks or ''}"
