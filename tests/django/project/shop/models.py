from django.db import models


class Order(models.Model):
    name = models.TextField(unique=True)
    paid = models.BooleanField(default=False)


class Parcel(models.Model):
    order = models.ForeignKey(Order, models.CASCADE)


class Payment(models.Model):
    id = models.UUIDField(primary_key=True)
    total = models.DecimalField(max_digits=9, decimal_places=2)
    created = models.DateTimeField(auto_now_add=True)
