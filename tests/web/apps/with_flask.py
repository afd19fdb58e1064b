from flask import Flask, request
from service import actuator, answer

app = Flask(__name__)
app.wsgi_app = actuator.wrap_wsgi(app.wsgi_app)


@app.get("/pay")
def pay():
    return answer("fails" in request.args)
