"""The engine, which runs every request: `route`, `route_many`, `Engine` and the server all use it.

This is the life of a request. Each name is a function or a class that you can look up.

    route(model, query, examples, ...)                                        routing/api.py
      |   resolve() turns the user's Options into a Plan                      routing/resolve.py
      v
    routing(plan), a generator that yields a DecodeWork, and returns a result routing/programs.py
      |   EngineCore wraps the generator in a Job                             jobs.py
      v
    EngineCore.step(), once for each forward pass                             core.py
      1. Scheduler admits jobs within the Budget                              scheduler.py
      2. DecodeWork asks its Search which placements go on. Each of those is  decode_work.py
         a DecodeSequence, which gives a ScheduledRow                         decoding/sequence.py
      3. FairQueue picks among all jobs' rows                                 fair_queue.py
      4. ModelRunner packs them into a PackedBatch, and calls the forward     model_runner.py
      5. Unmasking, the rows' LogitsConsumer, calls ops.unmask_step. That     decoding/unmasking.py
         kernel commits tokens in the TokenPool, and returns confidences      ops/unmask_op.py
         On a CPU it goes by ops/native.py and csrc/cpu.cpp to                kernels/cpu/ops.cpp
      |   until the search has no placement left to advance
      v
    choose() scores each placement's trace, and returns a RouteResult         routing/results.py

A placement's trace is the top probability at each of its answer positions, at each step.
Likelihoods and choices take the same path with a `ScoringWork`, which commits no tokens. `complete`
and `stream` step the core on the caller's thread, and `EngineThread` on a thread of its own.
"""
