"""Traces, as a server would record them."""

import time

from regraft.tracking.traces import Exchange, Traces, new_trace_id


def an_exchange(request, answer="unchecked", name="tiny", **more):
    request = request if isinstance(request, dict) else {"messages": [{"role": "user", "content": request}]}
    times, message = dict.fromkeys(["began", "ended"], time.time_ns()), {"role": "assistant", "content": answer}
    return Exchange(
        id=new_trace_id(), route="chat", model=f"{name}/1", request=request, answer=message, **times, **more
    )


def trace(request, answer="unchecked", name="tiny", good=None, correction=None, **more):
    Traces(name).save([exchange := an_exchange(request, answer, name, **more)])
    if good is not None or correction is not None:
        Traces(name).assess(exchange.id, bool(good), correction)
    return exchange.id
