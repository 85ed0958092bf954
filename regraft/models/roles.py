"""What other tools call the roles of a chat."""

CALL_ROLES = ("function_call", "tool_call")
RESULT_ROLES = ("tool", "function", "observation", "ipython", "tool_response", "tool_result", "function_call_output")
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "ai", "bot", "reasoning", *CALL_ROLES], "assistant"),
    **dict.fromkeys(RESULT_ROLES, "tool"),
}
"""To the one that chat templates take."""
