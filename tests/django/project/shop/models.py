from django.db import models


class Order(models.Model):
    name = models.TextField(unique=True)
    paid = models.BooleanField(default=False)


class Parcel(models.Model):
    order = models.ForeignKey(Order, models.CASCADE)
