from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import JsonResponse
from django.urls import path
from service import actuator, answer

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1"], SECRET_KEY="test")
urlpatterns = [path("pay", lambda request: JsonResponse(answer("fails" in request.GET)))]
app = actuator.wrap_wsgi(get_wsgi_application())
