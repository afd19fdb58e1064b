from django.urls import include, path
from orders import views

urlpatterns = [
    path("orders", views.place_order),
    path("orders/<int:order_id>", views.show_order),
    path("stock/<title>", views.show_stock),
    path("actuator/", include("seawall.django.urls")),
]
