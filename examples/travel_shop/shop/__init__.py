"""A travel shop that books a flight and a hotel, takes the payment, and e-mails the customer."""
