"""A service with a stop route, a daily budget per customer, and payments that wait for an approval.

The model is scripted. There is no authentication: a real service must check who the customer is.
"""

import asyncio
import json
import os
from contextlib import aclosing, asynccontextmanager

import payments
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import TaskResult
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.replay import ReplayChatCompletionClient
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from redis.asyncio import Redis

from stopwhen import BudgetTermination, MaxMessageTermination, TimeoutTermination, supervise
from stopwhen.integrations.redis import RedisBudget, RedisExternalTermination, request_stop

client = Redis.from_url(os.environ["REDIS_URL"])


@asynccontextmanager
async def lifespan(app):
    yield
    await client.aclose()


app = FastAPI(lifespan=lifespan)
app.include_router(payments.routes(client))


class SlowModel(ReplayChatCompletionClient):
    def __init__(self, seconds):
        super().__init__([f"Line {number} of the story." for number in range(1, 10)])
        self.seconds = seconds

    async def create(self, *arguments, **options):
        await asyncio.sleep(self.seconds)
        return await super().create(*arguments, **options)


def budget_of(customer):
    return RedisBudget(client, customer, max_usd=0.05, period="day", timezone="Europe/Paris")


@app.post("/customers/{customer}/runs/{run}")
async def start(customer: str, run: str, task: str = "Tell a story.", seconds_per_reply: float = 1):
    policy = (
        BudgetTermination(budget_of(customer), "scripted", prices={"scripted": (100, 400)})
        | RedisExternalTermination(client, f"{customer}/{run}")
        | MaxMessageTermination(9)
        | TimeoutTermination(600)
    )
    writer = AssistantAgent("writer", SlowModel(seconds_per_reply))
    team = supervise(RoundRobinGroupChat([writer], termination_condition=policy))

    async def lines():
        async with aclosing(team.run_stream(task=task)) as stream:  # a caller that hangs up ends the run
            async for item in stream:
                if isinstance(item, TaskResult):
                    yield json.dumps({"stop_reason": item.stop_reason}) + "\n"
                else:
                    yield json.dumps({"source": item.source, "text": item.to_text(), "worker": os.getpid()}) + "\n"

    return StreamingResponse(lines(), media_type="application/x-ndjson")


@app.post("/customers/{customer}/runs/{run}/stop")
async def stop(customer: str, run: str):
    await request_stop(client, f"{customer}/{run}", only_if_running=True)  # a second click stops nothing
    return {"worker": os.getpid()}


@app.get("/customers/{customer}/budget")
async def budget(customer: str):
    status = await budget_of(customer).status()
    return {"spent_usd": status.usd, "left_usd": status.usd_left, "resets_at": status.resets_at}
