"""The tasks that ship. The trainer needs none of them: `task.name` finds one here as it finds a user's file."""

BUILT_IN = {
    "sudoku": "oneloop.tasks.sudoku.task:SudokuTask",
    "code": "oneloop.tasks.code.task:CodeTask",
    "conversations": "oneloop.tasks.goals.task:ConversationsTask",
    "reasoning_gym": "oneloop.tasks.gym.task:GymTask",
}
TOOLS = {"python": "oneloop.tasks.code.tool:PythonTool"}
