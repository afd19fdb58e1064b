from service import actuator
from with_flask import app

server = actuator.serve(0)
app.add_url_rule("/port", "port", lambda: str(server.port))
