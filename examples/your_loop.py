"""Keep the loop: a `Router` says which rows to run, and takes their logits."""

import dllm_fast

model = dllm_fast.load("pocket")
examples = [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE"), ("CAFEFADE", "ADCBCDEB")]
instruction = "Replace each letter as the examples do."
prompt = dllm_fast.Prompt.from_text(model, "BADCAFED", examples, instruction=instruction)

router = dllm_fast.Router(model, prompt, gen_length=12, search="best_first")
while not router.done:
    logits = model.forward(router.input_ids, router.answer_positions)  # your engine goes here
    router.advance(logits)
print(router.result().text)
