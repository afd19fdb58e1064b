import sys

import uvicorn
from fastapi import FastAPI
from service import actuator, answer

app = FastAPI()
app.mount("/actuator", actuator)


@app.get("/pay")
def pay(fails: bool = False):
    return answer(fails)


if __name__ == "__main__":
    # Each worker then makes the actuator while it imports this script, before uvicorn is in charge.
    uvicorn.run("with_fastapi:app", fd=int(sys.argv[1]), workers=2, access_log=False)
