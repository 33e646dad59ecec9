"""Three envs on OpenEnv's own server. It runs in `.venv/openenv`, on an inherited socket."""

import socket
import sys

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Say(Action):
    message: str


class Move(Action):
    steps: int
    note: str = ""


class Heard(Observation):
    text: str
    extra: list[int] = []  # noqa: RUF012


class Parrot(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, topic="", **kwargs):
        self.turn = 0
        return Heard(text=f"Talk about {topic} {seed}.")

    def step(self, action):
        self.turn += 1
        if isinstance(action, Move):
            return Heard(text="Moved.", extra=[action.steps], reward=action.steps)
        metadata = {"turn": self.turn}
        return Heard(
            text="Go on.", reward=len(action.message), done=self.turn == 2, metadata=metadata
        )


class Doubler(MCPEnvironment):
    state = State()

    def __init__(self):
        server = FastMCP("doubler")

        @server.tool
        def double(n: int) -> int:
            """Doubles."""
            return 2 * n

        super().__init__(server)

    def reset(self, seed=None, episode_id=None, **kwargs):
        return Observation()

    def _step_impl(self, action, timeout_s=None, **kwargs):
        return Observation()


app = FastAPI()
app.mount("/text", create_app(Parrot, Say, Heard, max_concurrent_envs=3))
app.mount("/json", create_app(Parrot, Move, Heard))
app.mount("/tools", create_app(Doubler, CallToolAction, CallToolObservation))
listener = socket.socket(fileno=int(sys.argv[1]))
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
