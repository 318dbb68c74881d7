"""`task.agent`: an existing agent plays the episodes, and reaches the model through an OpenAI-compatible endpoint.

A request goes from the agent (agent_runs.py) through the HTTP server (server.py) to the main thread (agent_turns.py),
which finds its token ids (histories.py) and has the engine write the reply. Only a run with an agent imports this.
"""
