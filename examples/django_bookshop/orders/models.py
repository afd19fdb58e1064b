from django.db import models


class Order(models.Model):
    title = models.CharField(max_length=200)
    email = models.EmailField()
    confirmed = models.BooleanField(default=False)
