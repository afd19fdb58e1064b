from fastapi import FastAPI
from service import actuator, answer

app = FastAPI()
app.mount("/actuator", actuator)


@app.get("/pay")
def pay(fails: bool = False):
    return answer(fails)
